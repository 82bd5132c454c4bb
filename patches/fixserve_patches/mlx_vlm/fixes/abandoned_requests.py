"""A request with no stream runs on after its client has left, and a prefill that is cut is lost.

Stops that request at its next token, and keeps what has been read of a prompt for the retry.
"""

import sys
from collections.abc import Iterator
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve.errors import ClientLeftError
from fixserve_patches.mlx_vlm.adapter import generation, server, types, upstream

FIX = ModuleFix(__name__, serving=True, seams=generation.PREFILLS)


@FIX.before(generation.removing)
def _keep_prefill(generator: types.BatchGenerator, /, uid: int) -> None:
    """Store the prefix of a prompt whose prefill is cancelled."""
    has_failed = sys.exc_info()[0] is not None  # a row is also removed after a step that failed
    if has_failed or upstream.has_ranks():
        return
    if kept := generation.store_prefill(generator, uid):
        FIX.record("repaired", f"kept {kept} tokens of a request that was left")


@FIX.after(server.submitting)
def _stop_when_left(result: tuple[object, Any], /) -> object:
    """Look before each token of a whole reply whether its client is still there."""
    exchange = current_exchange()
    if exchange is None or exchange.request.streams:
        return None
    context, items = result

    def advance() -> object:
        if exchange.has_left():
            items.close()
            FIX.record("repaired", "stopped a request whose client has left")
            raise ClientLeftError
        return next(items)

    return context, server.ReplyItems(items, advance)


@FIX.around(generation.streaming)
def _stop_stream_when_left(proceed: Proceed[Iterator[object]], /) -> Iterator[object]:
    """Stop a reply in the releases without a batch, which generate in the request's own call."""
    exchange = current_exchange()
    for result in proceed():
        if exchange is not None and not exchange.request.streams and exchange.has_left():
            FIX.record("repaired", "stopped a request whose client has left")
            raise ClientLeftError
        yield result
