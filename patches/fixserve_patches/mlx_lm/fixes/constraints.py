"""response_format, tool_choice and a tool's `strict` are silently ignored.

Enforces them with llguidance, on the batch, single and draft paths. A model may reason first.
"""

import math
from collections.abc import Sequence
from typing import Any

from fixserve import ModuleFix, attached, current_exchange
from fixserve_patches.mlx.adapter.core import Processor, Processors
from fixserve_patches.mlx.guided import (
    UnguidedError,
    go_on_unguided,
    guided,
    vocabulary_of,
)
from fixserve_patches.mlx.markup import PROMPT_END, markup_of
from fixserve_patches.mlx_lm.adapter import server
from fixserve_patches.shared.constraints.guide import Guide
from fixserve_patches.shared.constraints.plan import OutputConstraints, Planner
from fixserve_patches.shared.tool_calls.options import reply_schema_of, tool_options_of

FIX = ModuleFix(__name__)


@FIX.before(server.submitting)
def _submit(generation_args: object) -> None:
    """With the arguments, they reach the other ranks too."""
    if (exchange := current_exchange()) and (request := exchange.request).is_chat:
        constraints = OutputConstraints(
            tool_options_of(request.body), reply_schema_of(request.body)
        )
        vars(generation_args).update({"fixserve_demands": constraints} if constraints else {})


@FIX.at(server.tokenized)
def _plan(job: server.Job) -> None:
    if (constraints := getattr(job.arguments, "fixserve_demands", None)) is None:
        return
    tokenizer: Any = job.tokenizer
    try:
        vocabulary = vocabulary_of(tokenizer, tokenizer.eos_token_ids)
    except UnguidedError as why:
        go_on_unguided(FIX.id, constraints, why)
        return
    planner = Planner(FIX.id, vocabulary, markup_of(tokenizer), constraints)
    plan = planner.plan(tokenizer.decode(job.prompt[-PROMPT_END:]))
    attached(job, "guides", list[Guide]).append(Guide(vocabulary, plan))


@FIX.after(server.listing_top_logprobs)
def _list(result: Sequence[dict[str, Any]], /) -> object:
    """A token that is ruled out has minus infinity, which JSON lacks."""
    return tuple(entry for entry in result if entry["logprob"] != -math.inf)


@FIX.after(server.making_processors)
def _add(result: list[Processor], /) -> Processors:
    guides = attached(job, "guides", list[Guide]) if (job := server.current_job()) else []
    return [*result, *map(guided, guides)] if guides else None
