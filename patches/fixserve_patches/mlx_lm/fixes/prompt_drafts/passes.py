"""Runs mlx-lm's model over a draft, and takes a wrong one out of any kind of cache."""

import copy
from typing import Any

from fixserve_patches.mlx.adapter.cache_shape import layers_of
from fixserve_patches.mlx.adapter.core import Array, Cache, Model, mx
from fixserve_patches.mlx_lm.adapter import cache_parts
from fixserve_patches.shared.drafts.drafter import Passes


class ModelPasses(Passes[Array]):
    """The passes of a model over `cache`, which holds one sequence."""

    def __init__(self, model: Model, cache: Cache) -> None:
        self._model = model
        self.cache = cache
        self._latest: list[int] = []
        # A recurrent state or a sliding window cannot be trimmed, so each is kept as it was.
        self._before: list[tuple[Any, dict[str, object]]] = []

    def run(self, tokens: list[int]) -> list[Array]:
        self._latest = tokens
        untrimmable = (each for each in layers_of(self.cache) if not cache_parts.always_trims(each))
        self._before = [(layer, copy.deepcopy(vars(layer))) for layer in untrimmable]
        logits = self._model(mx.array([tokens]), cache=self.cache)
        return [logits[:, row : row + 1] for row in range(len(tokens))]

    def take_back(self, count: int) -> list[int]:
        lost = self._latest[:-count] if self._before else []
        for layer in filter(cache_parts.always_trims, layers_of(self.cache)):
            layer.trim(count + len(lost))
        for layer, state in self._before:
            vars(layer).clear()
            vars(layer).update(state)
        self._before = []
        return lost


def gives_all_logits(model: Model, blank: Cache) -> bool:
    """Return whether a model gives logits for each token of a pass. This computes nothing."""
    return bool(model(mx.array([[0, 0]]), cache=blank).shape[1] == 2)
