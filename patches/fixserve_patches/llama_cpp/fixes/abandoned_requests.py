"""A request with no stream runs on after its client has left, and all others wait for it.

Stops it before its next batch of tokens. What has been read of its prompt stays for the retry.
"""

from collections.abc import Awaitable, Generator
from contextlib import ExitStack, suppress

from fixserve import ModuleFix, Proceed, Scoped, current_exchange
from fixserve.errors import ClientLeftError
from fixserve_patches.llama_cpp.adapter import upstream

FIX = ModuleFix(__name__, serving=True)

_after_the_stream = Scoped[ExitStack]()


@FIX.before(upstream.decoding)
def _decode() -> None:
    exchange = current_exchange()
    if exchange and exchange.has_left():
        FIX.record("repaired", "stopped a request whose client has left")
        raise ClientLeftError


@FIX.around(upstream.streaming)
async def _end_the_reply_with_its_stream(proceed: Proceed[Awaitable[None]], /) -> None:
    """Close the reply of a stream that was left, before the next request can begin.

    The server leaves that to the garbage collector. So each fix would clean up after this reply at
    any moment of a later one.
    """
    with ExitStack() as cleanup, _after_the_stream.set(cleanup):
        await proceed()


@FIX.after(upstream.completing)
def _close_after_the_stream(result: Generator[object, None, None], /) -> None:
    if (cleanup := _after_the_stream.get()) is not None:
        cleanup.callback(_close, result)


def _close(reply: Generator[object, None, None]) -> None:
    with suppress(ValueError):  # when the server is shut down, a thread may still be running it
        reply.close()
