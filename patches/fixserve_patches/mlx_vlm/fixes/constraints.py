"""tool_choice is only a hint to the model, and a tool's `strict` is ignored.

Enforces them with llguidance. A model may reason first. Relaxes a response_format that the server
cannot enforce whole.
"""

import json
from contextlib import suppress
from typing import Any

from fixserve import ModuleFix, Request, ServerFacts, current_exchange, refusal
from fixserve.protocol.paths import Body, at, replaced
from fixserve_patches.mlx.adapter.core import Processor
from fixserve_patches.mlx.guided import UnguidedError, go_on_unguided, guided, vocabulary_of
from fixserve_patches.mlx.markup import PROMPT_END_CHARACTERS, markup_of
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.mlx_vlm.state import generation_state, request_state
from fixserve_patches.shared.constraints.guide import Guide
from fixserve_patches.shared.constraints.plan import OutputConstraints, Planner
from fixserve_patches.shared.constraints.relaxing import (
    SchemaError,
    relaxed,
    without_large_divisors,
)
from fixserve_patches.shared.grammar.schema_limits import check_limits
from fixserve_patches.shared.tool_calls.options import tool_options_of

FIX = ModuleFix(
    __name__,
    serving=True,
    affects=upstream.STAGED,
    requires=("mlx-vlm.tool-calls", "mlx-vlm.draft-settings"),
)

_SCHEMA = ("response_format", "json_schema", "schema")


def _vocabulary(owner: Any) -> Any:
    return vocabulary_of(owner.tokenizer, owner.stop_tokens or [owner.tokenizer.eos_token_id])


@FIX.before(server.submitting)
def _plan_grammar(owner: Any, /, prompt: object, args: Any = None) -> None:
    """Build the grammar of a forced or strict tool call, for the generation thread to apply."""
    exchange = current_exchange()
    if not (exchange and args and request_state(exchange).is_tool_parser_replaced):
        return
    tool_options = tool_options_of(exchange.request.body)
    constraints = OutputConstraints(tool_options)
    if not constraints or (args.logits_processors and not tool_options.requires):
        return
    # A grammar costs a request its draft, and the server itself hides tools that are forbidden.
    if owner.draft_model is not None and tool_options.forbids:
        return
    try:
        vocabulary = _vocabulary(owner)
    except UnguidedError as why:
        with server.noting_errors(exchange):
            go_on_unguided(FIX.id, constraints, why)
        return
    planner = Planner(FIX.id, vocabulary, markup_of(owner.tokenizer, owner.processor), constraints)
    with server.noting_errors(exchange):
        generation_state(args).grammar_plan = planner.plan(str(prompt)[-PROMPT_END_CHARACTERS:])
    args.logits_processors = None  # a call is no text, so its response_format does not apply


@FIX.after(server.making_processors)
def _apply_grammar(result: list[Processor], owner: object, /, args: object) -> None:
    if plan := generation_state(args).grammar_plan:
        result.append(guided(Guide(_vocabulary(owner), plan)))


@FIX.after(server.writing_schema)
def _check_schema(result: str, /) -> str:
    """Refuse a schema that is beyond the limits within which llguidance may see one."""
    with server.noting_errors(current_exchange()):
        try:
            check_limits(json.loads(result))
        except (ValueError, RecursionError) as error:  # a schema may come as text
            message = f"The schema of response_format cannot be used: {error}. Simplify it."
            raise refusal(FIX.id, "response_format", message, code="invalid_grammar") from None
    return json.dumps(without_large_divisors(result))


def _relax(request: Request, facts: ServerFacts) -> Body | None:
    """Leave out of a response_format what the server cannot enforce."""
    schema = at(request.body, _SCHEMA)
    if not schema:
        return None
    with suppress(SchemaError):  # the server will refuse it
        enforceable = relaxed(schema)
        if enforceable.is_looser:
            body: Body = replaced(request.body, _SCHEMA, enforceable.schema)
            return body
    return None


FIX.request_hooks.append(_relax)
