"""A scripted model that writes a file again, word for word."""

import os
import shutil
import tempfile
from pathlib import Path

from fixserve_compat.agents.scripted import after_thinking, scripted_model

_LARGE_BYTES = 600 * 10**6
_WORDS = [f"entry_{number};" for number in range(120)]
FILE = "".join(_WORDS)
REQUEST_TO_COPY = f"Write this again: {FILE}"


def copier(*, is_hybrid: bool = False) -> Path:
    """Return the folder of the model that answers any request with `FILE`."""
    return scripted_model({"": after_thinking("A copy.", FILE)}, words=_WORDS, is_hybrid=is_hybrid)


def padded(model: Path, parent: Path) -> Path:
    """Return a copy of a model's folder whose GGUF ends in a hole, and so seems to be large."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    for name in ("job.json", "model.gguf"):
        shutil.copyfile(model / name, folder / name)
    os.truncate(folder / "model.gguf", _LARGE_BYTES)
    return folder
