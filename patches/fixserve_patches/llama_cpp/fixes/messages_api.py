"""There is no /v1/messages, which Claude Code needs.

The gateway serves it and its count_tokens from chat completions.
"""

from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve_patches.gateway.catalog import MESSAGES_LAYER
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.shared.messages_extras import (
    COUNT_ONLY,
    LAST_TOKENS,
    CountedError,
    stop_teller,
)

FIX = ModuleFix(__name__, serving=True, layers=(MESSAGES_LAYER,))


@FIX.before(upstream.completing)
def _count(prompt: Sequence[object]) -> None:
    """End a request that only wants the length of its prompt."""
    exchange = current_exchange()
    if exchange and exchange.request.body.get(COUNT_ONLY) and isinstance(prompt, list):
        exchange.error = CountedError(len(prompt))
        raise exchange.error


@FIX.around(upstream.generating)
def _generate(proceed: Proceed[Any], llama: upstream.Llama, /) -> object:
    """Keep the reply's last tokens, which show the stop string that has ended it."""
    teller = stop_teller(current_exchange())
    if teller is None:
        return proceed()
    last_tokens: deque[bytes] = deque(maxlen=LAST_TOKENS)
    teller.last_text = lambda: b"".join(last_tokens).decode(errors="replace")

    def keeping_the_last() -> Generator[int, object, None]:
        with closing(proceed()) as steps, suppress(StopIteration):
            token = next(steps)
            while True:
                last_tokens.append(llama.detokenize([token], special=False))
                inserted = yield token
                token = steps.send(inserted)

    return keeping_the_last()
