"""The temporary folder that a gateway shares with its child, and its upkeep.

Systems sweep old temporary files: macOS after three days, systemd after ten. So the gateway and the
child hold open or remember what they need from it, and each start makes its files anew.
"""

import os
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fixserve.errors import FixserveError

# A socket's path may have 104 bytes on macOS, and llama-server splits its --host at commas.
_LONGEST_TEMPORARY_PATH = 70
_ONLY_THE_OWNER = 0o700
_TOUCH_SECONDS = 3600


@contextmanager
def private_folder() -> Iterator[Path]:
    """Make a folder that only this user can enter, with a path short enough for a socket."""
    usual = tempfile.gettempdir()
    fits = len(os.fsencode(usual)) <= _LONGEST_TEMPORARY_PATH and "," not in usual
    parent = usual if fits else "/tmp"
    with tempfile.TemporaryDirectory("", "fixserve-", parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def is_own(path: Path) -> bool:
    """Return whether it exists and is this user's. In /tmp, anybody can take a swept name."""
    try:
        return path.lstat().st_uid == os.geteuid()
    except OSError:
        return False


class FolderUpkeep:
    """Keeps a private folder in place, with the subfolders that it has now."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        subfolders = (path for path in folder.iterdir() if path.is_dir())
        self._modes = {path: stat.S_IMODE(path.stat().st_mode) for path in subfolders}
        self._touched_at = time.time()

    def restore(self) -> None:
        """Make the folders again that were removed."""
        try:
            self._folder.mkdir(_ONLY_THE_OWNER, parents=True, exist_ok=True)
            if not is_own(self._folder):
                raise PermissionError("another user has taken its name")
            for path, mode in self._modes.items():
                path.mkdir(mode, exist_ok=True)
        except OSError as error:
            raise FixserveError(
                f"{self._folder} was removed, and cannot be made again: {error.strerror or error}. "
                "Start fixserve again."
            ) from None
        if time.time() - self._touched_at > _TOUCH_SECONDS:
            self._touch()

    def _touch(self) -> None:
        """Make it all look new to a sweep, since a lost socket costs a restart."""
        self._touched_at = time.time()
        with suppress(OSError):
            for path in (self._folder, *self._folder.iterdir()):
                os.utime(path)
