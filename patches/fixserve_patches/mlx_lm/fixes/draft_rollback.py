"""With a draft model, sliding-window and hybrid models give wrong text or refuse.

Keeps the state from before each round of drafts. When some are rejected it goes back there and
reads the accepted ones again.
"""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

from fixserve import ModuleFix, Proceed
from fixserve_patches.mlx.adapter.cache_shape import layers_of
from fixserve_patches.mlx.adapter.core import Array, Cache, Model
from fixserve_patches.mlx_lm.adapter import cache_parts, generation, upstream

FIX = ModuleFix(__name__)


class _Rewindable:
    """Stands in for a model, and keeps the state from before each of its recent calls."""

    def __init__(self, model: Model, calls: int) -> None:
        self._model = model
        self._recent: deque[tuple[Array, list[dict[str, object]]]] = deque(maxlen=calls)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, inputs: Array, cache: Cache) -> Array:
        fixed = (layer for layer in layers_of(cache) if not cache_parts.always_trims(layer))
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
                if cache_parts.always_trims(layer):
                    layer.trim(inputs.shape[1])
                else:
                    vars(layer).update(next(states))
            if undone > count:
                self(inputs[:, : undone - count], cache)
        return min(undone, count)


# By the id of each layer of the caches that are being generated into.
_of_layer: dict[int, _Rewindable] = {}


@FIX.around(generation.speculating)
def _speculate(
    proceed: Proceed[Any], /, num_draft_tokens: int = 2, **given: Any
) -> Iterator[object]:
    if (cache := given.get("prompt_cache")) is None:
        cache = upstream.new_cache(given["model"], given["draft_model"])
    split, stand_ins, registered = len(given["model"].layers), {}, list[int]()
    # The model checks all drafts in one call, and the draft model makes one call for each.
    parts = ("model", cache[:split], 1), ("draft_model", cache[split:], max(num_draft_tokens, 1))
    for name, part, calls in parts:
        if cache_parts.needs_checkpoints(part):
            stand_ins[name] = _Rewindable(given[name], calls)
            registered += map(id, part)
            _of_layer.update(dict.fromkeys(map(id, part), stand_ins[name]))
    try:
        yield from proceed(prompt_cache=cache, **stand_ins)
    finally:
        for key in registered:
            _of_layer.pop(key, None)


def _rewindable(cache: Cache) -> _Rewindable | None:
    return next(filter(None, map(_of_layer.get, map(id, cache))), None) if _of_layer else None


@FIX.around(upstream.CACHE.function("can_trim_prompt_cache"))
def _can_trim(proceed: Proceed[bool], /, cache: Cache) -> bool:
    return _rewindable(cache) is not None or proceed()


@FIX.around(generation.trimming)
def _trim(proceed: Proceed[int], /, cache: Cache, num_tokens: int) -> int:
    model = _rewindable(cache)
    return model.rewind(cache, num_tokens) if model else proceed()
