"""There is no /v1/messages, which Claude Code needs.

The gateway serves it and its count_tokens from chat completions.
"""

from collections import deque
from collections.abc import Iterator

from fixserve import ModuleFix, current_exchange
from fixserve_patches.gateway.apis import LAST_TOKENS, stop_teller
from fixserve_patches.gateway.catalog import MESSAGES_LAYER
from fixserve_patches.mlx_lm.adapter import server, types

FIX = ModuleFix(__name__, layers=(MESSAGES_LAYER,), wraps=[server.with_job])


@FIX.after(server.submitting)
def _submit(result: types.Submitted, owner: types.ResponseGenerator, /) -> object:
    def noting() -> Iterator[types.Response]:
        for response in result[1]:
            last.append(response.token)
            yield response

    if (teller := stop_teller(current_exchange())) is None:
        return None
    last, tokenizer = deque[int](maxlen=LAST_TOKENS), owner.model_provider.tokenizer
    teller.last_text = lambda: tokenizer.decode([*last])
    return result[0], noting()
