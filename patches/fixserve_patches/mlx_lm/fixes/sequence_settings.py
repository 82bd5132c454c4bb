"""Each sequence keeps its own processors and sampler as the batch grows and shrinks."""

from fixserve import Fix
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter.generation import PROMPT_BATCH, REPLY_BATCH
from fixserve_patches.mlx_lm.adapter.rows import Row, entering
from fixserve_patches.mlx_lm.adapter.types import Batch
from fixserve_patches.mlx_lm.adapter.upstream import issue

ID = "mlx-lm.sequence-settings"


def _fill_row(row: Row) -> None:
    if row.processors is None:
        row.processors = []


def _extend(wrapped: Wrapped[None], own: Batch, /, batch: Batch) -> None:
    wrapped(batch)
    own.logits_processors = [processors or [] for processors in own.logits_processors]


def _filter(wrapped: Wrapped[None], batch: Batch, /, keep: list[int]) -> None:
    samplers, processors = batch.samplers, batch.logits_processors
    wrapped(keep)
    if samplers:
        batch.samplers = [samplers[index] for index in keep]
    if processors:
        batch.logits_processors = [processors[index] for index in keep]


FIX = Fix(
    id=ID,
    symptom="A request with penalties crashes its batch, or silently loses them.",
    remedy="Keeps one sampler and one list of processors for every row, plain rows included.",
    affects="<0.32",
    links=(issue(1472),),
    wraps=(
        entering(_fill_row),
        PROMPT_BATCH.wrap("extend", _extend, "batch"),
        REPLY_BATCH.wrap("filter", _filter, "keep"),
    ),
)
