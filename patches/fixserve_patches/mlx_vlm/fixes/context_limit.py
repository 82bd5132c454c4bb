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

# This is read on import, since the server sets the variable itself later.
_HAS_LIMIT_VARIABLE = "MLX_VLM_MAX_TOKENS" in os.environ
# With `context_management`, the server sets the limits of its summaries and of the reply.
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "context_management")
# The arguments that are being submitted, which the server's check of their size is not passed.
_arguments = Scoped[types.GenerationArguments]()


@FIX.at(server.handing_over)
def _turn_off_summaries(request: Request) -> Body | None:
    if isinstance(request.dialect, Chat) and not request.body.get("context_management"):
        return {**request.body, "context_management": []}
    return None


def _reply_limit(exchange: Exchange, prompt_tokens: int, max_tokens: int | None) -> int:
    """Return how long the reply may be, or refuse a prompt that fills the context.

    The server's `max_tokens` holds only if the request or the user has chosen it.
    """
    is_requested = any(exchange.request.body.get(name) for name in _LIMITS)
    is_configured = _HAS_LIMIT_VARIABLE or is_on_the_command_line("--max-tokens")
    chosen = max_tokens if is_requested or is_configured else None
    with server.noting_errors(exchange):
        return reply_limit(FIX.id, prompt_tokens, context_of(upstream.loaded_model()), chosen)


@FIX.around(server.submitting)
def _note_arguments(
    proceed: Proceed[object], /, args: types.GenerationArguments | None = None
) -> object:
    if args is None:
        return proceed()
    with _arguments.set(args):
        return proceed()


@FIX.before(server.checking_size)
def _limit_reply(prompt_tokens: int, max_tokens: int) -> Changes:
    exchange = current_exchange()
    if exchange is None:
        return None
    limit = _reply_limit(exchange, prompt_tokens, max_tokens)
    if arguments := _arguments.get():
        arguments.max_tokens = limit
    return {"max_tokens": limit}


@FIX.before(generation.generating, versions=upstream.ONE_STAGE)
def _limit_reply_without_batch(input_ids: Array, max_tokens: int | None = None) -> Changes:
    exchange = current_exchange()
    if exchange is None:
        return None
    return {"max_tokens": _reply_limit(exchange, input_ids.size, max_tokens)}
