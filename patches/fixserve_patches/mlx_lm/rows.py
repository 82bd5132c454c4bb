"""One view of the sequences given to `BatchGenerator.insert`, whatever the release."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fixserve import Wrap
from fixserve_patches.mlx_lm.upstream import GENERATE, ONE_STAGE, STAGED, Cache, Wrapped

_INSERT_SEGMENTS = f"{GENERATE}:BatchGenerator.insert_segments"
_INSERT = f"{GENERATE}:BatchGenerator.insert"
_STAGED_PARAMETERS = (
    "segments",
    "max_tokens",
    "caches",
    "all_tokens",
    "samplers",
    "logits_processors",
)
_ONE_STAGE_PARAMETERS = ("prompts", "max_tokens", "caches", "samplers", "logits_processors")


@dataclass
class Row:
    segments: list[Any]
    cache: Cache | None
    all_tokens: Any
    sampler: Any
    processors: Any
    staged: bool


def around_insert(wrapper: Wrapped) -> tuple[Wrap, Wrap]:
    """Wrap the method through which every sequence enters a batch. It returns their uids."""
    return (
        Wrap(_INSERT_SEGMENTS, wrapper, parameters=_STAGED_PARAMETERS, versions=STAGED),
        Wrap(_INSERT, wrapper, parameters=_ONE_STAGE_PARAMETERS, versions=ONE_STAGE),
    )


def on_insert(edit: Callable[[Row], None]) -> tuple[Wrap, Wrap]:
    """Let `edit` change each sequence before it enters a batch."""

    def insert(wrapped: Wrapped, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
        staged = hasattr(generator, "insert_segments")
        names = _STAGED_PARAMETERS if staged else _ONE_STAGE_PARAMETERS
        given = dict(zip(names, args, strict=False))
        given |= {name: kwargs[name] for name in names if name in kwargs}
        rows = _rows(generator, given, staged)
        if not rows:
            return wrapped(*args, **kwargs)
        for row in rows:
            edit(row)
        given |= {
            "segments": [row.segments for row in rows],
            "prompts": [row.segments[0] for row in rows if not staged],
            "caches": [row.cache for row in rows],
            "all_tokens": [[] if row.all_tokens is None else row.all_tokens for row in rows],
            "samplers": [row.sampler for row in rows],
            "logits_processors": [row.processors for row in rows],
        }
        by_position = [given[name] for name in names[: len(args)]]
        by_name = {name: given[name] for name in names[len(args) :] if name in given}
        return wrapped(*by_position, *args[len(names) :], **(kwargs | by_name))

    return around_insert(insert)


def _rows(generator: Any, given: dict[str, Any], staged: bool) -> list[Row]:
    prompts = given.get("segments" if staged else "prompts", ())
    defaults = {"caches": None, "all_tokens": None, "samplers": None}
    columns = [
        given.get(name) or [default] * len(prompts)
        for name, default in (defaults | {"logits_processors": generator.logits_processors}).items()
    ]
    if any(len(column) != len(prompts) for column in columns):
        return []  # a caller's mistake, for upstream to report
    return [
        Row(list(prompt) if staged else [prompt], cache, tokens, sampler, processors, staged)
        for prompt, cache, tokens, sampler, processors in zip(prompts, *columns, strict=True)
    ]
