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
    size = readable_size(settings.disk_cache_bytes or 0)
    return f"fixserve: prompt caches are kept on disk in {Folder().path}, up to {size}"


class File(NamedTuple):
    used: float
    name: str
    size: int


class Folder:
    def __init__(self, budget: int = 0) -> None:
        self.path = cache_directory() / "prompts"
        self.budget = budget
        if budget:
            set_bytes("disk", held=sum(file.size for file in self.files()), budget=budget)

    def names(self, prefix: str) -> list[str]:
        try:
            return [name for name in os.listdir(self.path) if name.startswith(prefix)]
        except OSError:
            return []

    def files(self) -> list[File]:
        """Those of fixserve's, the least recently used first."""
        found = []
        for name in filter(_OWN.fullmatch, self.names("")):
            with suppress(FileNotFoundError):
                facts = os.lstat(f"{self.path}/{name}")
                found.append(File(facts.st_mtime, name, facts.st_size))
        return sorted(found)

    def open(self, name: str) -> BinaryIO:
        descriptor = os.open(self.path / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        facts = os.fstat(descriptor)
        if not stat.S_ISREG(facts.st_mode) or facts.st_uid != os.getuid():
            os.close(descriptor)
            raise DamagedFileError("it is no file of this user's")
        return os.fdopen(descriptor, "rb")

    @contextmanager
    def new_file(self, size: int) -> Iterator[Path]:
        """An empty one, with room for `size` bytes. It goes again unless it is published."""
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
        if path.stat().st_size > self.budget:
            raise OSError(errno.EFBIG, "it is larger than disk_cache_bytes")
        path.replace(self.path / name)
        self._make_room(0)  # another server may have written meanwhile

    def mark_used(self, names: Iterable[str]) -> None:
        """The first will be the last to go."""
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.path / name, ns=(now - 1000 * index,) * 2, follow_symlinks=False)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.path / name).unlink()

    def clear(self) -> None:
        for file in self.files():
            (self.path / file.name).unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        files, disk = self.files(), shutil.disk_usage(self.path)
        held, count = sum(file.size for file in files), len(files)
        spare = disk.free - min(_LEAST_FREE_BYTES, disk.total // 20)
        most = min(self.budget, held + spare) - size
        for file in files:
            is_unfinished = file.name.startswith(UNFINISHED)
            is_abandoned = time.time() - file.used > _ABANDONED_SECONDS
            # What cannot fit in any case pushes nothing out.
            is_surplus = (most >= 0 or not size) and (held > most or count >= _MOST_FILES)
            if is_abandoned if is_unfinished else is_surplus:
                self.remove(file.name)
                held, count = held - file.size, count - 1
        set_bytes("disk", held=held, budget=self.budget)
        if size and held > most:
            raise OSError(errno.ENOSPC, "the disk is nearly full, or disk_cache_bytes too small")
