"""Checksums and labels the files that llama-server has written, while no request is running."""

import asyncio
import os
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fixserve import record
from fixserve.records import log_failure
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import common_length
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.pauses import Pauses
from fixserve_patches.shared.disk.read_cost import SMALL_BYTES
from fixserve_patches.shared.disk.saving import PIECE_BYTES

_GLANCE_SECONDS = 0.05


@dataclass(eq=False)
class SlotFile:
    """A slot's state of `size` bytes, which has no label yet. Closing `removal` removes it.

    `publish` is given its checksum, on another thread. That covers its first `checked` bytes.
    """

    cache_files: CacheFiles
    path: Path
    size: int
    tokens: bytes
    removal: ExitStack
    publish: Callable[[int], None]
    checksum: int = 0
    checked: int = 0
    is_needed: bool = False


class Labeller:
    """Finishes the files of all models. It holds no lock, so no request waits for it."""

    def __init__(self, pauses: Pauses) -> None:
        self._pauses = pauses
        self._tasks: dict[SlotFile, asyncio.Future[None]] = {}

    @property
    def has_work(self) -> bool:
        """Return whether any file is still unfinished."""
        return bool(self._tasks)

    def add(self, file: SlotFile) -> None:
        """Finish this file in the background."""
        self._tasks[file] = asyncio.ensure_future(self._finish(file))

    async def finish_all(self) -> None:
        """Finish every file now, for an exit or a change of model."""
        await self._hurry(list(self._tasks))

    async def finish_those_for(self, cache_files: CacheFiles, prompt: bytes, held: int) -> None:
        """Finish now the files that would spare this prompt more time than that takes."""

        def is_useful(file: SlotFile) -> bool:
            gain = common_length(file.tokens, prompt) - held
            # The rest is read for the checksum, and then all of it by the server.
            to_read = 2 * file.size - file.checked
            is_quicker = cache_files.read_cost.favours_reading(to_read, gain, None)
            return file.cache_files.identity == cache_files.identity and gain > NEAR and is_quicker

        await self._hurry(list(filter(is_useful, self._tasks)))

    async def _hurry(self, files: list[SlotFile]) -> None:
        for file in files:
            file.is_needed = True
        if files:
            await asyncio.wait([self._tasks[file] for file in files])

    async def _finish(self, file: SlotFile) -> None:
        try:
            while file.checked < file.size:
                if self._must_yield(file):
                    os.utime(file.path)  # or the folder would take it for an abandoned one
                    await asyncio.sleep(_GLANCE_SECONDS)
                else:
                    await asyncio.to_thread(self._checksum_in_this_pause, file)
            await asyncio.to_thread(file.publish, file.checksum)
        except OSError as error:
            why = f"did not write a prompt cache: {error.strerror or error}"
            record(file.cache_files.fix_id, "warned", why, once=True)
        except Exception as error:
            log_failure("labelling a slot's file", error)
        finally:
            del self._tasks[file]
            file.removal.close()

    def _must_yield(self, file: SlotFile) -> bool:
        return self._pauses.is_busy and file.size > SMALL_BYTES and not file.is_needed

    def _checksum_in_this_pause(self, file: SlotFile) -> None:
        with file.path.open("rb") as opened:
            opened.seek(file.checked)
            while file.checked < file.size and not self._must_yield(file):
                piece = opened.read(PIECE_BYTES)
                if not piece:
                    raise OSError("it was cut short")
                file.checksum = zlib.crc32(piece, file.checksum)
                file.checked += len(piece)
