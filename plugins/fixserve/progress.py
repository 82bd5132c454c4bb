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
_BYTES = 16
# The page holds two counters: the steps that are done, and the `computing` calls in progress.
_STEPS = 0
_COMPUTING = 1


class _Progress:
    """The counters of this process. They are in private memory until `share` is called."""

    def __init__(self) -> None:
        self.page = memoryview(bytearray(_BYTES)).cast("q")
        self.lock = threading.Lock()


_process = _Progress()


class ProgressReader:
    """The gateway's view of a new page. It stays valid when the page's file is removed."""

    def __init__(self, folder: Path) -> None:
        (folder / FILE_NAME).unlink(missing_ok=True)
        (folder / FILE_NAME).write_bytes(bytes(_BYTES))
        self._page = _mapped(folder)

    def read(self) -> int | None:
        """Return the server's count of steps, or None unless its model is at work."""
        return self._page[_STEPS] if self._page[_COMPUTING] else None


def share(folder: Path) -> None:
    """Count in the page that the gateway has made in this folder, from now on."""
    _process.page = _mapped(folder)


def _mapped(folder: Path) -> memoryview:
    with (folder / FILE_NAME).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("q")


def count_step() -> None:
    """Record that the model has done some work."""
    _process.page[_STEPS] += 1


def steps() -> int:
    return _process.page[_STEPS]


def step(proceed: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap a call, and count its end as a step."""
    result = proceed(*args, **kwargs)
    count_step()
    return result


def computing(proceed: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap a call that waits for nothing but the model, so that the gateway can see it hang."""
    with _process.lock:
        _process.page[_COMPUTING] += 1
    try:
        return proceed(*args, **kwargs)
    finally:
        with _process.lock:
            _process.page[_COMPUTING] -= 1
            count_step()


def generating(
    proceed: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any
) -> Generator[Any, Any, None]:
    """Wrap a generator as `computing` wraps a call. The time between items does not count."""
    with closing(proceed(*args, **kwargs)) as items:
        sent = None
        while True:
            try:
                item = computing(items.send, None, sent)
            except StopIteration:
                return
            sent = yield item
