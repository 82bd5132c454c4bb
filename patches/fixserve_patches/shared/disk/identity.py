"""What a cache belongs to: the files of a model, an engine, and the settings that shape a state."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_OF_A_MODEL = (".safetensors", ".json", ".py", ".npz", ".gguf")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def model_files(path: str | os.PathLike[str] | None) -> list[Path]:
    """Those of a folder, or all parts of a GGUF."""
    if not path:
        return []
    if (own := Path(path)).is_dir():
        return sorted(file for file in own.iterdir() if file.suffix in _OF_A_MODEL)
    stem, is_split, _ = own.name.rpartition("-00001-of-")
    siblings = own.parent.iterdir() if is_split else [own]
    return sorted(file for file in siblings if file.name.startswith(stem))


def fingerprint(files: Iterable[Path]) -> list[tuple[object, ...]]:
    """Reading weights would take too long. No way of replacing a file keeps its ctime."""
    found: list[tuple[object, ...]] = []
    for file in files:
        with suppress(OSError):
            facts = file.stat()
            found.append((file.name, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
    return found
