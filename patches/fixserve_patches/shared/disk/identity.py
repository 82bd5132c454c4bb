"""Names a cache's owner: a model's files, an engine, and the settings that shape a state."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_MODEL_SUFFIXES = (".safetensors", ".json", ".py", ".npz", ".gguf")


def digest(*parts: object) -> str:
    """Return a name for these values, which is the same in every process."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def model_files(path: str | os.PathLike[str] | None) -> list[Path]:
    """Return the files of the model in a folder, or all parts of a GGUF."""
    if not path:
        return []
    model = Path(path)
    if model.is_dir():
        return sorted(file for file in model.iterdir() if file.suffix in _MODEL_SUFFIXES)
    stem, is_split, _ = model.name.rpartition("-00001-of-")
    if not is_split:
        return [model]
    return sorted(file for file in model.parent.iterdir() if file.name.startswith(stem))


def fingerprint(files: Iterable[Path]) -> list[tuple[object, ...]]:
    """Return the name, size and times of each of these files that exists.

    Reading weights would take too long. No way of replacing a file keeps its ctime.
    """
    found: list[tuple[object, ...]] = []
    for file in files:
        with suppress(OSError):
            facts = file.stat()
            found.append((file.name, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
    return found
