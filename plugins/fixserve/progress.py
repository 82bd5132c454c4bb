"""A page of memory in which a Python server shows its gateway that the model is at work.

The gateway can read it while the server answers nothing. Only time inside `computing` can count
as a hang, so loading, downloading and waiting for a client never do.
"""

import mmap
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import Any

FILE_NAME = "progress"
_STEPS, _COMPUTING = 0, 1
_BYTES = 16

_page = memoryview(bytearray(_BYTES)).cast("q")
_lock = threading.Lock()


class ProgressReader:
    """The gateway's view of a new page. It stays valid when the page's file is removed."""

    def __init__(self, folder: Path) -> None:
        (folder / FILE_NAME).unlink(missing_ok=True)
        (folder / FILE_NAME).write_bytes(bytes(_BYTES))
        self._page = _mapped(folder)

    def read(self) -> int | None:
        """Returns the server's count of steps, or None unless its model is at work."""
        return self._page[_STEPS] if self._page[_COMPUTING] else None


def share(folder: Path) -> None:
    global _page
    _page = _mapped(folder)


def _mapped(folder: Path) -> memoryview:
    with (folder / FILE_NAME).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("q")


def count_step() -> None:
    """The model has done some work."""
    _page[_STEPS] += 1


def steps() -> int:
    return _page[_STEPS]


def step(proceed: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for a call whose end is progress."""
    result = proceed(*args, **kwargs)
    _page[_STEPS] += 1
    return result


def computing(proceed: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for a call that waits for nothing but the model."""
    with _lock:
        _page[_COMPUTING] += 1
    try:
        return proceed(*args, **kwargs)
    finally:
        with _lock:
            _page[_COMPUTING] -= 1
            _page[_STEPS] += 1


def generating(
    proceed: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any
) -> Generator[Any, Any, None]:
    """As `computing`, for a generator. The time between its items is the reader's."""
    with closing(proceed(*args, **kwargs)) as items:
        sent = None
        while True:
            try:
                item = computing(items.send, None, sent)
            except StopIteration:
                return
            sent = yield item
