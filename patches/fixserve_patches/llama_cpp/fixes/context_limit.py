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
    """Lift upstream's default of 16 tokens for a completion."""
    if request.is_chat or "max_tokens" in request.body:
        return None
    return {**request.body, "max_tokens": None}


@FIX.around(upstream.completing)
def _complete(proceed: Proceed[Any], /) -> Iterator[object]:
    try:
        yield from proceed()
    except ValueError as error:
        exchange = current_exchange()
        sizes = http.TOO_LONG.search(str(error))
        if exchange is None or sizes is None:
            raise
        prompt_tokens = int(sizes[1])
        context = int(sizes[2])
        FIX.record("refused", f"a prompt of {prompt_tokens} tokens for a context of {context}")
        param = "messages" if exchange.request.is_chat else "prompt"
        raise ContextFullError(prompt_tokens, context, param) from None


FIX.request_hooks.append(_without_a_limit)
