"""A full context is computed anyway, summarised in silence, or refused in words no agent knows.

Refuses that prompt at once, in each API's own words. A reply may use the rest of the context. A
chat is summarised only if it has `context_management`.
"""

import os

from fixserve import Changes, Exchange, ModuleFix, Proceed, Request, Scoped, current_exchange
from fixserve.protocol.openai import Chat
from fixserve.protocol.paths import Body
from fixserve_patches.mlx.adapter.core import Array
from fixserve_patches.mlx_vlm.adapter import generation, server, types, upstream
from fixserve_patches.mlx_vlm.adapter.context import context_of
from fixserve_patches.shared.command_line import is_on_the_command_line
from fixserve_patches.shared.context_limit import reply_limit

FIX = ModuleFix(__name__, serving=True)

# The server sets this variable itself, later.
_IS_SET = "MLX_VLM_MAX_TOKENS" in os.environ
# With the last, the server sets the limits of its summaries and of the reply.
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "context_management")
_arguments = Scoped[types.GenerationArguments]()


@FIX.at(server.handing_over)
def _without_summaries(request: Request) -> Body | None:
    is_left_to_it = isinstance(request.dialect, Chat) and not request.body.get("context_management")
    return {**request.body, "context_management": []} if is_left_to_it else None


def _limit(exchange: Exchange, prompt: int, limit: int | None) -> int:
    is_named = any(exchange.request.body.get(name) for name in _LIMITS)
    is_set = _IS_SET or is_on_the_command_line("--max-tokens")
    with server.noting_errors(exchange):
        context = context_of(upstream.loaded_model())
        return reply_limit(FIX.id, prompt, context, limit if is_named or is_set else None)


@FIX.around(server.submitting)
def _submit(proceed: Proceed[object], /, args: types.GenerationArguments | None = None) -> object:
    if args is None:
        return proceed()
    with _arguments.set(args):
        return proceed()


@FIX.before(server.checking_size)
def _check(prompt_tokens: int, max_tokens: int) -> Changes:
    if (exchange := current_exchange()) is None:
        return None
    limit = _limit(exchange, prompt_tokens, max_tokens)
    if arguments := _arguments.get():
        arguments.max_tokens = limit
    return {"max_tokens": limit}


@FIX.before(generation.generating, versions=upstream.ONE_STAGE)
def _generate_step(input_ids: Array, max_tokens: int | None = None) -> Changes:
    exchange = current_exchange()
    return {"max_tokens": _limit(exchange, input_ids.size, max_tokens)} if exchange else None
