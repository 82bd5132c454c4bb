"""The stage at which a sequence enters a batch, the same in every release."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fixserve import Proceed
from fixserve.seam import Stage
from fixserve_patches.mlx.adapter.core import Cache, Processor, Sampler
from fixserve_patches.mlx_lm.adapter.generation import GENERATOR
from fixserve_patches.mlx_lm.adapter.types import BatchGenerator
from fixserve_patches.mlx_lm.adapter.upstream import ONE_STAGE, STAGED

_STAGED_PARAMETERS = "segments max_tokens caches all_tokens samplers logits_processors"
_ONE_STAGE_PARAMETERS = "prompts max_tokens caches samplers logits_processors"


@dataclass
class Row:
    """A sequence, which each step may change. Each of `on_entry` is called with its uid."""

    generator: BatchGenerator
    staged: bool
    segments: list[list[int]]
    cache: Cache | None
    all_tokens: list[int] | None
    sampler: Sampler | None
    processors: list[Processor] | None
    on_entry: list[Callable[[int], object]] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        """The tokens that its cache does not hold."""
        return [token for segment in self.segments for token in segment]


def _insert(proceed: Proceed[list[int]], generator: BatchGenerator, /, **given: Any) -> list[int]:
    staged = hasattr(generator, "insert_segments")
    rows = _rows_in(given, generator, staged)
    if not rows:
        return proceed()
    for row in rows:
        for step in entering.steps:
            step(row)
    uids = proceed(**_arguments_for(rows, staged))
    for row, uid in zip(rows, uids, strict=True):
        for callback in row.on_entry:
            callback(uid)
    return uids


def _rows_in(given: dict[str, Any], generator: BatchGenerator, staged: bool) -> list[Row]:
    """Turn upstream's arguments, which are a list for each setting, into rows."""
    prompts = given.get("segments" if staged else "prompts", ())
    count = len(prompts)
    # These are in the order of the fields of `Row`.
    columns = [
        given.get("caches") or [None] * count,
        given.get("all_tokens") or [None] * count,
        given.get("samplers") or [None] * count,
        given.get("logits_processors") or [generator.logits_processors] * count,
    ]
    if any(len(column) != count for column in columns):
        return []  # a caller's mistake, for upstream to report
    rows = []
    for prompt, *settings in zip(prompts, *columns, strict=True):
        segments = list(prompt) if staged else [prompt]
        rows.append(Row(generator, staged, segments, *settings))
    return rows


def _arguments_for(rows: list[Row], staged: bool) -> dict[str, object]:
    """Turn rows back into upstream's arguments."""
    arguments: dict[str, object] = {
        "caches": [row.cache for row in rows],
        "samplers": [row.sampler for row in rows],
        "logits_processors": [row.processors for row in rows],
    }
    if staged:
        arguments["segments"] = [row.segments for row in rows]
        arguments["all_tokens"] = [[] if row.all_tokens is None else row.all_tokens for row in rows]
    else:
        arguments["prompts"] = [row.segments[0] for row in rows]
    return arguments


entering: Stage[Callable[[Row], None]] = Stage(
    GENERATOR.on(STAGED).wrap("insert_segments", _insert, _STAGED_PARAMETERS),
    GENERATOR.on(ONE_STAGE).wrap("insert", _insert, _ONE_STAGE_PARAMETERS),
)
