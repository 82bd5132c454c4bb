"""A request with no stream runs on after its client has left.

Stops it at its next token.
"""

from typing import Any

from fixserve import ModuleFix, current_exchange
from fixserve.errors import ClientLeftError
from fixserve_patches.mlx_vlm.adapter import server, upstream

FIX = ModuleFix(__name__, affects=upstream.STAGED, serving=True)


@FIX.at(server.submitting)
def _submit(result: tuple[object, Any], /) -> object:
    if (exchange := current_exchange()) is None or exchange.request.streams:
        return None
    context, items = result

    def advance() -> object:
        if exchange.has_left():
            items.close()
            FIX.record("repaired", "stopped a request whose client has left")
            raise ClientLeftError
        return next(items)

    return context, server.ReplyItems(items, advance)
