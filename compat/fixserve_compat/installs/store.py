"""Folders that are built once and kept between runs."""

import hashlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from fixserve import FixserveError
from fixserve.host.settings import cache_directory as cache_directory

_FINISHED = ".fixserve-finished"


def cached(
    name: str,
    recipe: str,
    build: Callable[[Path], object],
    usable: Callable[[Path], bool] = Path.exists,
) -> Path:
    """The folder that `build` fills for this recipe.

    It is built in place, because environments cannot be moved. The mark goes in last, so an
    interrupted build is thrown away by the next caller.
    """
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:12]
    folder = cache_directory() / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name)}-{digest}"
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
