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
        """Those that its cache does not hold."""
        return [token for segment in self.segments for token in segment]


def _insert(proceed: Proceed[list[int]], generator: BatchGenerator, /, **given: Any) -> list[int]:
    staged = hasattr(generator, "insert_segments")
    if not (rows := _rows(generator, given, staged)):
        return proceed()
    for row in rows:
        for step in entering.steps:
            step(row)
    changed: dict[str, object] = {"caches": [row.cache for row in rows]}
    changed["samplers"] = [row.sampler for row in rows]
    changed["logits_processors"] = [row.processors for row in rows]
    if staged:
        earlier = [[] if row.all_tokens is None else row.all_tokens for row in rows]
        uids = proceed(segments=[row.segments for row in rows], all_tokens=earlier, **changed)
    else:
        uids = proceed(prompts=[row.segments[0] for row in rows], **changed)
    for row, uid in zip(rows, uids, strict=True):
        for note in row.on_entry:
            note(uid)
    return uids


def _rows(generator: BatchGenerator, given: dict[str, Any], staged: bool) -> list[Row]:
    prompts = given.get("segments" if staged else "prompts", ())
    defaults = dict.fromkeys(("caches", "all_tokens", "samplers"))
    defaults["logits_processors"] = generator.logits_processors
    columns = [given.get(name) or [default] * len(prompts) for name, default in defaults.items()]
    if any(len(column) != len(prompts) for column in columns):
        return []  # a caller's mistake, for upstream to report
    return [
        Row(generator, staged, list(prompt) if staged else [prompt], *rest)
        for prompt, *rest in zip(prompts, *columns, strict=True)
    ]


# So the guard gets plain integers, and can hand the seed a row that is to be recomputed.
entering: Stage[Callable[[Row], None]] = Stage(
    GENERATOR.on(STAGED).wrap("insert_segments", _insert, _STAGED_PARAMETERS),
    GENERATOR.on(ONE_STAGE).wrap("insert", _insert, _ONE_STAGE_PARAMETERS),
    order="token-int32 graceful-decode abandoned-requests memory-budget sequence-settings "
    "checkpoint-rescue cache-merge-guard token-buffer-seed",
)
