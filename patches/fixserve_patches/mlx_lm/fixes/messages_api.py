"""There is no /v1/messages, which Claude Code needs.

The gateway serves it and its count_tokens from chat completions.
"""

from collections import deque
from collections.abc import Iterator

from fixserve import ModuleFix, current_exchange
from fixserve_patches.gateway.catalog import MESSAGES_LAYER
from fixserve_patches.mlx.leading_space import leading_space
from fixserve_patches.mlx_lm.adapter import server, types
from fixserve_patches.shared.messages_extras import LAST_TOKENS, stop_teller

FIX = ModuleFix(__name__, layers=(MESSAGES_LAYER,), wraps=[server.with_job])


@FIX.after(server.submitting)
def _keep_last_tokens(
    result: types.Submitted, owner: types.ResponseGenerator, /
) -> types.Submitted | None:
    """Keep the end of the reply, in which the stop string that ended it will be looked for."""
    teller = stop_teller(current_exchange())
    if teller is None:
        return None
    context, responses = result
    tokenizer = owner.model_provider.tokenizer
    last_tokens: deque[int] = deque(maxlen=LAST_TOKENS)
    teller.last_text = lambda: tokenizer.decode(list(last_tokens))

    def collected() -> Iterator[types.Response]:
        for response in responses:
            last_tokens.append(response.token)
            yield response

    return context, collected()


@FIX.after(server.submitting)
def _keep_first_tokens(
    result: types.Submitted, owner: types.ResponseGenerator, /
) -> types.Submitted | None:
    """Keep the start of a reply that goes on from a prefill."""
    editor = leading_space(current_exchange())
    if editor is None:
        return None
    context, responses = result
    tokenizer = owner.model_provider.tokenizer

    def noted() -> Iterator[types.Response]:
        for response in responses:
            editor.note_token(tokenizer, response.token)
            yield response

    return context, noted()
