"""Gives freed memory back to the operating system once the gateway is idle.

Large bodies are read in small pieces. The C allocator keeps such pieces for later, and so the
process would stay as large as it was at its busiest.
"""

import asyncio
import ctypes
import gc
from collections.abc import Callable

import psutil

# Layers let go of a request within seconds, for example once its state is on disk.
_DELAYS_SECONDS = (1.0, 3.0, 6.0)
# Less growth than this is not worth a collection.
_NOTICEABLE_BYTES = 4 * 2**20
_M_ARENA_MAX = -8  # from glibc's malloc.h


def share_one_heap() -> None:
    """Have all later threads allocate from glibc's main heap.

    `malloc_trim` leaves the free end of any other heap alone, which holds up to twice the largest
    body. Threads that take turns at the interpreter gain nothing from heaps of their own.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)


class IdleMemory:
    """Releases memory a few times after the last request, if the process has grown."""

    def __init__(self, is_idle: Callable[[], bool]) -> None:
        self._is_idle = is_idle
        self._process = psutil.Process()
        self._timer: asyncio.TimerHandle | None = None
        # What exists by now stays, and leaving it out makes each collection short.
        gc.freeze()
        self._size_at_start = self._process.memory_info().rss

    def note_request_ended(self) -> None:
        """Start the wait for idleness anew."""
        if self._timer:
            self._timer.cancel()
        self._schedule(0)

    def _schedule(self, step: int) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_DELAYS_SECONDS[step], self._release, step)

    def _release(self, step: int) -> None:
        if not self._is_idle():
            return
        if self._process.memory_info().rss > self._size_at_start + _NOTICEABLE_BYTES:
            gc.collect()  # the traceback of a failed request holds its body in a cycle
            _trim_the_heap()
        if step + 1 < len(_DELAYS_SECONDS):
            self._schedule(step + 1)


def _trim_the_heap() -> None:
    """Have glibc or macOS give free pages back. Other allocators do that by themselves."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))
    elif hasattr(libc, "malloc_zone_pressure_relief"):
        libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
