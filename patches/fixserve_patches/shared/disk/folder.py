"""The private folder of cache files. It keeps to a budget, and any number of servers may share it.

A file is written under another name and then renamed, and never changes after that.
"""

import errno
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fixserve.errors import readable_size
from fixserve.host.settings import Settings, cache_directory
from fixserve.records import set_bytes
from fixserve_patches.shared.disk.file_format import DamagedFileError

UNFINISHED = "unfinished-"
_OWN = re.compile(rf"[0-9a-f]{{32}}-[a-z0-9-]+\.v[0-9]+|{UNFINISHED}\w+")
_ABANDONED_SECONDS = 120
_MOST_FILES = 8192
_LEAST_FREE_BYTES = 2 * 10**9


def notice(settings: Settings) -> str:
    """Return the line with which start-up says where the files are."""
    size = readable_size(settings.disk_cache_bytes or 0)
    return f"fixserve: prompt caches are kept on disk in {Folder().path}, up to {size}"


class File(NamedTuple):
    """A file in the folder. `used` is the time when it was last written or needed."""

    used: float
    name: str
    size: int


class Folder:
    """The folder of cache files, which may hold `budget` bytes."""

    def __init__(self, budget: int = 0) -> None:
        self.path = cache_directory() / "prompts"
        self.budget = budget
        if budget:
            set_bytes("disk", held=sum(file.size for file in self.files()), budget=budget)

    def names(self, prefix: str) -> list[str]:
        """Return the names in the folder that begin with `prefix`."""
        try:
            return [name for name in os.listdir(self.path) if name.startswith(prefix)]
        except OSError:
            return []

    def files(self) -> list[File]:
        """Return fixserve's own files, the least recently used first."""
        found = []
        for name in filter(_OWN.fullmatch, self.names("")):
            with suppress(FileNotFoundError):
                facts = os.lstat(f"{self.path}/{name}")
                found.append(File(facts.st_mtime, name, facts.st_size))
        return sorted(found)

    def open(self, name: str) -> BinaryIO:
        """Open a file for reading, unless it is a link, a pipe or another user's."""
        descriptor = os.open(self.path / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        facts = os.fstat(descriptor)
        if not stat.S_ISREG(facts.st_mode) or facts.st_uid != os.getuid():
            os.close(descriptor)
            raise DamagedFileError("it is no file of this user's")
        return os.fdopen(descriptor, "rb")

    @contextmanager
    def new_file(self, size: int) -> Iterator[Path]:
        """Yield an empty file, with room for `size` bytes. It is removed unless it is published."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.chmod(0o700)
        self._make_room(size)
        descriptor, path = tempfile.mkstemp(prefix=UNFINISHED, dir=self.path)
        os.close(descriptor)
        try:
            yield Path(path)
        finally:
            Path(path).unlink(missing_ok=True)

    def publish(self, path: Path, name: str) -> None:
        """Give a file from `new_file` its name, under which every server can find it."""
        if path.stat().st_size > self.budget:
            raise OSError(errno.EFBIG, "it is larger than disk_cache_bytes")
        path.replace(self.path / name)
        self._make_room(0)  # another server may have written meanwhile

    def mark_used(self, names: Iterable[str]) -> None:
        """Mark these files as used just now, in such a way that the first will be evicted last."""
        now = time.time_ns()
        for index, name in enumerate(names):
            used = now - 1000 * index
            with suppress(OSError):
                os.utime(self.path / name, ns=(used, used), follow_symlinks=False)

    def remove(self, name: str) -> None:
        """Remove a file, if it is still there."""
        with suppress(OSError):
            (self.path / name).unlink()

    def clear(self) -> None:
        """Remove all of fixserve's files."""
        for file in self.files():
            (self.path / file.name).unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Evict files until `size` more bytes fit both the budget and the disk."""
        files = self.files()
        held = sum(file.size for file in files)
        count = len(files)
        disk = shutil.disk_usage(self.path)
        spare = disk.free - min(_LEAST_FREE_BYTES, disk.total // 20)
        most = min(self.budget, held + spare) - size
        # What cannot fit in any case pushes nothing out.
        may_evict = most >= 0 or not size
        for file in files:
            if file.name.startswith(UNFINISHED):
                must_go = time.time() - file.used > _ABANDONED_SECONDS
            else:
                must_go = may_evict and (held > most or count >= _MOST_FILES)
            if must_go:
                self.remove(file.name)
                held -= file.size
                count -= 1
        set_bytes("disk", held=held, budget=self.budget)
        if size and held > most:
            raise OSError(errno.ENOSPC, "the disk is nearly full, or disk_cache_bytes too small")
