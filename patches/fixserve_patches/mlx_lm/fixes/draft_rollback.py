"""With a draft model, sliding-window and hybrid models give wrong text or refuse.

Keeps the state from before each round of drafts. When some are rejected it goes back there and
reads the accepted ones again.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fixserve import ModuleFix, Proceed
from fixserve_patches.mlx.adapter.cache_shape import layers_of
from fixserve_patches.mlx.adapter.core import Array, Cache, Model
from fixserve_patches.mlx_lm.adapter import cache_parts, generation, upstream
from fixserve_patches.mlx_lm.adapter.state import PROCESS

FIX = ModuleFix(__name__)


class _ModelCall(NamedTuple):
    """The inputs of a call, and the attributes that each untrimmable layer had before it."""

    inputs: Array
    states_before: list[dict[str, object]]


class _Rewindable:
    """Stands in for a model, and keeps the state from before each of its recent calls."""

    def __init__(self, model: Model, calls: int) -> None:
        self._model = model
        self._recent: deque[_ModelCall] = deque(maxlen=calls)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, inputs: Array, cache: Cache) -> Array:
        untrimmable = [layer for layer in layers_of(cache) if not cache_parts.always_trims(layer)]
        states = [copy.deepcopy(vars(layer)) for layer in untrimmable]
        self._recent.append(_ModelCall(inputs, states))
        return self._model(inputs, cache=cache)

    def rewind(self, cache: Cache, count: int) -> int:
        """Take up to `count` tokens out of the cache, and return how many it took.

        It undoes whole calls, and then reads again the tokens that should stay.
        """
        undone = 0
        while undone < count and self._recent:
            call = self._recent.pop()
            _undo(call, cache)
            undone += call.inputs.shape[1]
            if undone > count:
                self(call.inputs[:, : undone - count], cache)
        return min(undone, count)


def _undo(call: _ModelCall, cache: Cache) -> None:
    states = iter(call.states_before)
    for layer in layers_of(cache):
        if cache_parts.always_trims(layer):
            layer.trim(call.inputs.shape[1])
        else:
            vars(layer).update(next(states))


@FIX.around(generation.speculating)
def _make_rewindable(
    proceed: Proceed[Any], /, num_draft_tokens: int = 2, **given: Any
) -> Iterator[object]:
    """Give upstream a rewindable stand-in for each model whose cache cannot be trimmed."""
    cache = given.get("prompt_cache")
    if cache is None:
        cache = upstream.new_cache(given["model"], given["draft_model"])
    split = len(given["model"].layers)
    # The model checks all drafts in one call, and the draft model makes one call for each.
    parts = [
        ("model", cache[:split], 1),
        ("draft_model", cache[split:], max(num_draft_tokens, 1)),
    ]
    stand_ins: dict[str, _Rewindable] = {}
    rewinders: dict[int, Callable[[Cache, int], int]] = {}
    for name, part, calls in parts:
        if cache_parts.needs_checkpoints(part):
            stand_ins[name] = _Rewindable(given[name], calls)
            for layer in part:
                rewinders[id(layer)] = stand_ins[name].rewind
    PROCESS.rewinders.update(rewinders)
    try:
        yield from proceed(prompt_cache=cache, **stand_ins)
    finally:
        for layer_id in rewinders:
            PROCESS.rewinders.pop(layer_id, None)


def _rewinder_of(cache: Cache) -> Callable[[Cache, int], int] | None:
    """Return the function that rewinds this cache, if drafts are being written to it."""
    if not PROCESS.rewinders:
        return None
    for layer in cache:
        if rewind := PROCESS.rewinders.get(id(layer)):
            return rewind
    return None


@FIX.around(upstream.CACHE.function("can_trim_prompt_cache"))
def _can_trim(proceed: Proceed[bool], /, cache: Cache) -> bool:
    return _rewinder_of(cache) is not None or proceed()


@FIX.around(generation.trimming)
def _trim(proceed: Proceed[int], /, cache: Cache, num_tokens: int) -> int:
    rewind = _rewinder_of(cache)
    return rewind(cache, num_tokens) if rewind else proceed()
