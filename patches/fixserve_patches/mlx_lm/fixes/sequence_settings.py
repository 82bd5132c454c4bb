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
def _fill_joined_rows(result: None, batch: types.Batch, /) -> None:
    batch.logits_processors = [processors or [] for processors in batch.logits_processors]


@FIX.around(generation.REPLY_BATCH.function("filter"))
def _filter_settings(proceed: Proceed[None], batch: types.Batch, /, keep: list[int]) -> None:
    """Keep the samplers and processors of just the rows that stay."""
    samplers = batch.samplers
    processors = batch.logits_processors
    proceed()
    if samplers:
        batch.samplers = [samplers[index] for index in keep]
    if processors:
        batch.logits_processors = [processors[index] for index in keep]
