"""Keeps folders that are built once between runs."""

import hashlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from fixserve import FixserveError
from fixserve.host.settings import cache_directory as cache_directory

_FINISHED = ".fixserve-finished"


def bytecode_directory() -> Path:
    return cache_directory() / "bytecode"


def bytecode_variables() -> dict[str, str]:
    """Return the variables that make Python keep all bytecode in the cache.

    A user's own environment then stays as it is. Without bytecode, as where the machine sets
    PYTHONDONTWRITEBYTECODE, each start of the gateway would take three times as long.
    """
    return {"PYTHONPYCACHEPREFIX": str(bytecode_directory()), "PYTHONDONTWRITEBYTECODE": ""}


def cached(
    name: str,
    recipe: str,
    build: Callable[[Path], object],
    usable: Callable[[Path], bool] = Path.exists,
) -> Path:
    """Return the folder that `build` fills for this recipe.

    It is built in place, because environments cannot be moved. The marker file goes in last, so
    an interrupted build is thrown away by the next caller.
    """
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:12]
    safe_name = re.sub(r"[^A-Za-z0-9.]+", "-", name)
    folder = cache_directory() / f"{safe_name}-{digest}"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if not ((folder / _FINISHED).exists() and usable(folder)):
                (folder / _FINISHED).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                (folder / _FINISHED).touch()
    except OSError as error:
        remedy = "FIXSERVE_CACHE_DIR moves the cache to another folder."
        raise FixserveError(f"Cannot build {name}: {error}. {remedy}") from error
    return folder
