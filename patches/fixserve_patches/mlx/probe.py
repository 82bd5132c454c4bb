"""Runs a few tokens through a loaded model, to see whether caching or batching changes them."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fixserve.upstream import LazyModule
from fixserve_patches.mlx.adapter.cache_shape import attention_layers, layers_of, lengthen
from fixserve_patches.mlx.adapter.core import Array, Cache, mx
from fixserve_patches.mlx.block_attention import picks_blocks

_TEXT = "The first day of the week is"
_PROMPT, _STEPS = 4, 2
# A neighbour is as much longer as fits in this share of the weights' memory, within these bounds.
# Odd numbers keep the padding from lining up with any block of rows.
_MEMORY_SHARE, _LEAST_MEMORY, _LEAST_PADDING, _MOST_PADDING = 0.005, 2**21, 67, 4099

_tree: Any = LazyModule("mlx.utils")

# The logits of each pass, in the order in which several ranks must compute them.
Passes = list[Array]


class Probe:
    """Each `flaw` is a reason, or "". With several ranks, all must ask together."""

    def __init__(
        self, model: Any, new_cache: Callable[[], Cache], tokenizer: Any, is_distributed: bool
    ) -> None:
        self._model = model
        self._new_cache = new_cache
        self._tokenizer = tokenizer
        self._is_distributed = is_distributed
        self._weights = [array for _, array in _tree.tree_flatten(model.parameters())]
        self._alone, self.failure = self._compute(lambda: self._in_parts(_PROMPT))

    def flaw_when_cut(self) -> str:
        """A cache hit and a checkpoint both cut the prompt, and go on from a copy."""
        if self.failure:  # its requests will tell, with the model's own error
            return ""
        if self._anywhere(self._looks_past_its_window()):
            return "its attention looks further back than its sliding window keeps"
        return self._judge(lambda: self._in_parts(_PROMPT // 2), "a prompt is read in parts")

    def flaw_in_a_batch(self) -> str:
        if self.failure:
            return f"the model raised {self.failure} when it was tried"
        if self._anywhere(picks_blocks(self._model, self._new_cache)):
            return "its sparse attention picks blocks of rows, which a batch's padding shifts"
        return self._judge(self._beside_a_longer_row, "a longer request shares its batch")

    def flaw_in_a_batch_of_one(self) -> str:
        """mlx-vlm goes on from its prompt cache in the caches of a batch, even for one request."""
        return self._judge(self._as_the_only_row, "it goes on from a cached prompt")

    def _looks_past_its_window(self) -> bool:
        """Then a token sees more rows inside a step of a prefill than at the start of one."""
        cache, too_wide = self._new_cache(), list[bool]()

        def watched(layer: Any, make_mask: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            too_wide.append((kwargs.get("window_size") or 0) > layer.max_size)
            return make_mask(*args, **kwargs)

        for layer in layers_of(cache):
            if hasattr(layer, "max_size") and hasattr(layer, "make_mask"):
                layer.make_mask = partial(watched, layer, layer.make_mask)
        self._feed([self._tokens[:_PROMPT]], cache)  # never evaluated
        return any(too_wide)

    @property
    def _tokens(self) -> list[int]:
        return list(self._tokenizer.encode(_TEXT) * (_PROMPT + _STEPS))[: _PROMPT + _STEPS]

    def _in_parts(self, cut: int) -> Passes:
        cache, prompt = self._new_cache(), self._tokens[:_PROMPT]
        passes = [self._feed([prompt[:cut]], cache)]
        if prompt[cut:]:
            cache = copy.deepcopy(cache)
            passes.append(self._feed([prompt[cut:]], cache))
        return passes + self._decode(1, cache)

    def _beside_a_longer_row(self) -> Passes:
        prompt, batch = self._tokens[:_PROMPT], _merged([self._new_cache(), self._new_cache()])
        prefill = self._feed([prompt[::-1], prompt], batch)
        neighbour, own = ([layer.extract(row) for layer in batch] for row in range(2))
        lengthen(neighbour, self._padding(neighbour))
        return [prefill, *self._decode(2, _merged([neighbour, own]))]

    def _as_the_only_row(self) -> Passes:
        prefill = self._feed([self._tokens[:_PROMPT]], cache := self._new_cache())
        return [prefill, *self._decode(1, _merged([cache]))]

    def _padding(self, cache: Cache) -> int:
        held = sum(layer.keys.nbytes + layer.values.nbytes for layer in attention_layers(cache))
        memory = max(_MEMORY_SHARE * sum(array.nbytes for array in self._weights), _LEAST_MEMORY)
        return min(max(int(memory * _PROMPT / max(held, 1)) | 1, _LEAST_PADDING), _MOST_PADDING)

    def _feed(self, rows: list[list[int]], cache: Cache) -> Any:
        """The last row's last logits."""
        output = self._model(mx.array(rows), cache=cache)
        return getattr(output, "logits", output)[-1, -1]

    def _decode(self, rows: int, cache: Cache) -> Passes:
        return [self._feed([[token]] * rows, cache) for token in self._tokens[_PROMPT:]]

    def _compute(self, run: Callable[[], Passes]) -> tuple[Passes, str]:
        """The logits of the decoding steps, or the name of the error."""
        passes, failure = [], ""
        try:
            passes = run()
        except Exception as error:
            failure = type(error).__name__
        if self._anywhere(bool(failure)):
            return [], failure or "an error on another rank"
        try:
            for logits in passes if self._is_distributed else passes[-_STEPS:]:
                mx.eval(logits)
        except Exception as error:
            return [], type(error).__name__
        finally:
            mx.clear_cache()
        return passes[-_STEPS:], ""

    def _judge(self, run: Callable[[], Passes], when: str) -> str:
        steps, failure = self._compute(run)
        if failure:
            return f"the model raises {failure} when {when}"
        # A fault shows in every step. Rounding can tip the choice of an expert in one.
        change = min(map(_relative_change, steps, self._alone))
        if self._anywhere(not change <= self._rounding()):
            return f"its logits change by {change:.2%} when {when}"
        return ""

    def _rounding(self) -> float:
        """What reordered sums do to the logits. It adds up over the layers like a random walk."""
        if any(array.dtype in (mx.bfloat16, mx.float16) for array in self._weights):
            precision = 2 * 2**-7
        else:  # a GPU may multiply float32 with 10 bits
            precision = 2**-15 if mx.default_device() == mx.cpu else 2**-9
        return precision * math.sqrt(max(len(getattr(self._model, "layers", ())), 4))

    def _anywhere(self, holds: bool) -> bool:
        return bool(mx.distributed.all_sum(mx.array(int(holds)))) if self._is_distributed else holds


def _merged(rows: list[Cache]) -> Cache:
    return [layers[0].merge(list(layers)) for layers in zip(*rows, strict=True)]


def _relative_change(logits: Array, right: Array) -> float:
    # Some models bar tokens with an infinite logit.
    ours, theirs = (mx.where(mx.isinf(right), 0, x.astype(mx.float32)) for x in (logits, right))
    return mx.std(ours - theirs).item().real / max(mx.std(theirs).item().real, 1e-30)
