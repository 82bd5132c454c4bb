"""Rejected draft tokens are taken back from recurrent and sliding-window state too."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.cache_shape import layers_of
from fixserve_patches.features.mlx.adapter.core import Array, Cache, Model
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter.cache_parts import always_trims, needs_checkpoints
from fixserve_patches.mlx_lm.adapter.generation import speculating, trimming
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, new_cache

ID = "mlx-lm.draft-rollback"


class _Rewindable:
    """Stands in for a model, and keeps the state from before each of its recent calls."""

    def __init__(self, model: Model, calls: int) -> None:
        self._model = model
        self._recent: deque[tuple[Array, list[dict[str, object]]]] = deque(maxlen=calls)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, inputs: Array, cache: Cache) -> Array:
        fixed = (layer for layer in layers_of(cache) if not always_trims(layer))
        self._recent.append((inputs, [copy.deepcopy(vars(layer)) for layer in fixed]))
        return self._model(inputs, cache=cache)

    def rewind(self, cache: Cache, count: int) -> int:
        """Undo whole calls, then read again the tokens that should stay."""
        undone = 0
        while undone < count and self._recent:
            inputs, before = self._recent.pop()
            undone += inputs.shape[1]
            states = iter(before)
            for layer in layers_of(cache):
                if always_trims(layer):
                    layer.trim(inputs.shape[1])
                else:
                    vars(layer).update(next(states))
            if undone > count:
                self(inputs[:, : undone - count], cache)
        return min(undone, count)


# By the id of each layer of the caches that are being generated into.
_of_layer: dict[int, _Rewindable] = {}


def _speculate(
    wrapped: Wrapped[Any],
    _: None,
    /,
    prompt: Array,
    model: Any,
    draft_model: Any,
    *args: object,
    **kw: Any,
) -> Iterator[object]:
    if kw.get("prompt_cache") is None:
        kw["prompt_cache"] = new_cache(model, draft_model)
    cache: Cache = kw["prompt_cache"]
    split, drafts = len(model.layers), kw.get("num_draft_tokens", 2)
    models, registered = [model, draft_model], list[int]()
    # The model checks all drafts in one call, and the draft model makes one call for each.
    for index, (part, calls) in enumerate(((cache[:split], 1), (cache[split:], max(drafts, 1)))):
        if needs_checkpoints(part):
            models[index] = _Rewindable(models[index], calls)
            registered += map(id, part)
            _of_layer.update(dict.fromkeys(map(id, part), models[index]))
    try:
        with closing(wrapped(prompt, *models, *args, **kw)) as steps:
            yield from steps
    finally:
        for key in registered:
            _of_layer.pop(key, None)


def _rewindable(cache: Cache) -> _Rewindable | None:
    return next(filter(None, map(_of_layer.get, map(id, cache))), None) if _of_layer else None


def _can_trim(wrapped: Wrapped[bool], _: None, /, cache: Cache) -> bool:
    return _rewindable(cache) is not None or wrapped(cache)


def _trim(wrapped: Wrapped[int], _: None, /, cache: Cache, num_tokens: int) -> int:
    model = _rewindable(cache)
    return model.rewind(cache, num_tokens) if model else wrapped(cache, num_tokens)


FIX = Fix(
    id=ID,
    symptom="With a draft model, sliding-window and hybrid models give wrong text or refuse.",
    remedy=(
        "Keeps the state from before each round of drafts. When some are rejected it goes back "
        "there and reads the accepted ones again."
    ),
    wraps=(
        speculating(_speculate),
        trimming(_trim),
        CACHE.wrap("can_trim_prompt_cache", _can_trim, "cache"),
    ),
)
