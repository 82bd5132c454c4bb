"""Rejected draft tokens are taken back from recurrent and sliding-window state too."""

import copy
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.cache_parts import always_trims, needs_checkpoints
from fixserve_patches.mlx_lm.upstream import CACHE, GENERATE, Cache, Wrapped, caches
from fixserve_patches.mlx_shared.cache_shape import layers_of

ID = "mlx-lm.draft-rollback"


class _Rewindable:
    """Stands in for a model, and keeps the state from before each of its recent calls."""

    def __init__(self, model: Any, calls: int) -> None:
        self._model = model
        self._recent: deque[tuple[Any, list[Any]]] = deque(maxlen=calls)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, inputs: Any, cache: Cache) -> Any:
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


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.of_layer: dict[int, _Rewindable] = {}


_thread = _ThisThread()


def _speculate(
    wrapped: Wrapped,
    _: None,
    /,
    prompt: Any,
    model: Any,
    draft_model: Any,
    *args: Any,
    **kwargs: Any,
) -> Iterator[Any]:
    cache = kwargs.get("prompt_cache")
    if cache is None:
        cache = caches.make_prompt_cache(model) + caches.make_prompt_cache(draft_model)
        kwargs["prompt_cache"] = cache
    split, drafts = len(model.layers), kwargs.get("num_draft_tokens", 2)
    models, table = [model, draft_model], _thread.of_layer
    registered: list[int] = []
    # The model checks all drafts in one call, and the draft model makes one call for each.
    for index, (part, calls) in enumerate(((cache[:split], 1), (cache[split:], max(drafts, 1)))):
        if needs_checkpoints(part):
            models[index] = _Rewindable(models[index], calls)
            registered += map(id, part)
            table.update(dict.fromkeys(map(id, part), models[index]))
    try:
        with closing(wrapped(prompt, *models, *args, **kwargs)) as steps:
            yield from steps
    finally:
        for key in registered:
            table.pop(key, None)


def _rewindable(cache: Cache) -> _Rewindable | None:
    table = _thread.of_layer
    return (
        next((table[id(layer)] for layer in cache if id(layer) in table), None) if table else None
    )


def _can_trim(wrapped: Wrapped, _: None, /, cache: Cache) -> Any:
    return _rewindable(cache) is not None or wrapped(cache)


def _trim(wrapped: Wrapped, _: None, /, cache: Cache, num_tokens: int) -> Any:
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
        Wrap(
            f"{GENERATE}:speculative_generate_step",
            _speculate,
            parameters=("prompt", "model", "draft_model", "num_draft_tokens", "prompt_cache"),
        ),
        Wrap(f"{CACHE}:can_trim_prompt_cache", _can_trim, parameters=("cache",)),
        Wrap(f"{CACHE}:trim_prompt_cache", _trim, parameters=("cache", "num_tokens")),
    ),
)
