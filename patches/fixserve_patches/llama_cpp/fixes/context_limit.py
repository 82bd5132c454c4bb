"""A stream with a full context gets no error that agents know. A completion ends after 16 tokens.

Refuses that prompt in the words that agents know. A reply may use the rest of the context.
"""

from collections.abc import Iterator
from typing import Any

from fixserve import ModuleFix, Proceed, Request, ServerFacts, current_exchange
from fixserve.errors import ContextFullError
from fixserve.protocol.paths import Body
from fixserve_patches.llama_cpp.adapter import http, upstream

FIX = ModuleFix(__name__, serving=True)


def _without_a_limit(request: Request, facts: ServerFacts) -> Body | None:
    is_cut = not request.is_chat and "max_tokens" not in request.body
    return {**request.body, "max_tokens": None} if is_cut else None


@FIX.around(upstream.completing)
def _complete(proceed: Proceed[Any], /) -> Iterator[object]:
    try:
        yield from proceed()
    except ValueError as error:
        if not (exchange := current_exchange()) or not (sizes := http.TOO_LONG.search(str(error))):
            raise
        FIX.record("refused", f"a prompt of {sizes[1]} tokens for a context of {sizes[2]}")
        param = "messages" if exchange.request.is_chat else "prompt"
        raise ContextFullError(int(sizes[1]), int(sizes[2]), param) from None


FIX.request_hooks.append(_without_a_limit)
