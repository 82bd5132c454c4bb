"""response_format, tool_choice and a tool's `strict` are silently ignored.

Enforces them with llguidance, on the batch, single and draft paths. A model may reason first.
"""

import math
from collections.abc import Sequence
from typing import Any

from fixserve import ModuleFix, current_exchange
from fixserve_patches.mlx.adapter.core import Processor, Processors
from fixserve_patches.mlx.guided import UnguidedError, go_on_unguided, guided, vocabulary_of
from fixserve_patches.mlx.markup import PROMPT_END, markup_of
from fixserve_patches.mlx_lm.adapter import server, types
from fixserve_patches.mlx_lm.adapter.state import submission_of
from fixserve_patches.shared.constraints.guide import Guide
from fixserve_patches.shared.constraints.plan import OutputConstraints, Planner
from fixserve_patches.shared.tool_calls.options import reply_schema_of, tool_options_of

FIX = ModuleFix(__name__)


@FIX.before(server.submitting)
def _note_constraints(generation_args: types.GenerationArguments) -> None:
    """Put a chat's constraints with its arguments, so that they reach the other ranks too."""
    exchange = current_exchange()
    if exchange is None or not exchange.request.is_chat:
        return
    body = exchange.request.body
    constraints = OutputConstraints(tool_options_of(body), reply_schema_of(body))
    if constraints:
        submission_of(generation_args).constraints = constraints


@FIX.at(server.tokenized)
def _make_guide(job: server.Job) -> None:
    constraints = job.submission.constraints
    if constraints is None:
        return
    tokenizer: Any = job.tokenizer
    try:
        vocabulary = vocabulary_of(tokenizer, tokenizer.eos_token_ids)
    except UnguidedError as why:
        go_on_unguided(FIX.id, constraints, why)
        return
    planner = Planner(FIX.id, vocabulary, markup_of(tokenizer), constraints)
    plan = planner.plan(tokenizer.decode(job.prompt[-PROMPT_END:]))
    job.guide = Guide(vocabulary, plan)


@FIX.after(server.listing_top_logprobs)
def _drop_masked_tokens(result: Sequence[dict[str, Any]], /) -> object:
    """Leave out the tokens that are ruled out. They have minus infinity, which JSON lacks."""
    return tuple(entry for entry in result if entry["logprob"] != -math.inf)


@FIX.after(server.making_processors)
def _add_guide(result: list[Processor], /) -> Processors:
    job = server.current_job()
    if job is None or job.guide is None:
        return None
    return [*result, guided(job.guide)]
