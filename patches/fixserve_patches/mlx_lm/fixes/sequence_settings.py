"""A request with penalties crashes its batch, or silently loses them.

Keeps one sampler and one list of processors for every row, plain rows included.
"""

from fixserve import ModuleFix, Proceed
from fixserve_patches.mlx_lm.adapter import generation, rows, types, upstream

FIX = ModuleFix(__name__, affects="<0.32", links=(upstream.issue(1472),))


@FIX.at(rows.entering)
def _fill_row(row: rows.Row) -> None:
    if row.processors is None:
        row.processors = []


@FIX.after(generation.PROMPT_BATCH.function("extend"))
def _extend(result: None, own: types.Batch, /) -> None:
    own.logits_processors = [processors or [] for processors in own.logits_processors]


@FIX.around(generation.REPLY_BATCH.function("filter"))
def _filter(proceed: Proceed[None], batch: types.Batch, /, keep: list[int]) -> None:
    samplers, processors = batch.samplers, batch.logits_processors
    proceed()
    if samplers:
        batch.samplers = [samplers[index] for index in keep]
    if processors:
        batch.logits_processors = [processors[index] for index in keep]
