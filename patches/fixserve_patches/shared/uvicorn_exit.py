"""Lets a server that runs on uvicorn finish some work when it ends."""

from collections.abc import Callable

from fixserve import Namespace, Proceed, Wrap
from fixserve_patches.shared.disk.write_queue import before_signals_end_the_process


def at_exit(last_work: Callable[[], None]) -> Wrap:
    """Return a wrap that calls `last_work` when the server ends.

    uvicorn raises its signal again once it has shut down, so `atexit` would never run.
    """

    def run(proceed: Proceed[None], /) -> None:
        before_signals_end_the_process(last_work)
        try:
            proceed()
        finally:
            last_work()

    return Namespace("uvicorn.server:Server").wrap("run", run)
