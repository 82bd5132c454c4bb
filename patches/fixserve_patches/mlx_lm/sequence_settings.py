"""Each sequence keeps its own processors and sampler as the batch grows and shrinks."""

from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.rows import Row, on_insert
from fixserve_patches.mlx_lm.upstream import GENERATE, STAGED, Wrapped, issue

ID = "mlx-lm.sequence-settings"


def _fill_row(row: Row) -> None:
    if row.processors is None:
        row.processors = []


def _extend(wrapped: Wrapped, own: Any, /, batch: Any) -> None:
    wrapped(batch)
    own.logits_processors = [processors or [] for processors in own.logits_processors]


def _filter(wrapped: Wrapped, batch: Any, /, keep: list[int]) -> None:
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
        *on_insert(_fill_row),
        Wrap(
            f"{GENERATE}:PromptProcessingBatch.extend",
            _extend,
            parameters=("batch",),
            versions=STAGED,
        ),
        Wrap(f"{GENERATE}:GenerationBatch.filter", _filter, parameters=("keep",), versions=STAGED),
    ),
)
