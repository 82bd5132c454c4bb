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
_PROMPT = 4
_STEPS = 2
# The other row of a batch is longer by as many tokens as fit in this share of the weights' memory.
_MEMORY_SHARE = 0.005
_LEAST_MEMORY = 2**21
# Odd numbers keep the padding from lining up with any block of rows.
_LEAST_PADDING = 67
_MOST_PADDING = 4099

_tree: Any = LazyModule("mlx.utils")

# The logits of each pass, in the order in which several ranks must compute them.
Passes = list[Array]


class Probe:
    """Compares a model's logits in a plain run with those of other ways to read the same tokens.

    Each `flaw` method returns why that way gives another result, or "". `failure` names the error
    of the plain run, if it raised one. With several ranks, all must make each call together.
    """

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
        """Try to cut the prompt and go on from a copy, as a cache hit and a checkpoint both do."""
        if self.failure:  # its requests will fail with the model's own error
            return ""
        if self._anywhere(self._looks_past_its_window()):
            return "its attention looks further back than its sliding window keeps"
        return self._judge(lambda: self._in_parts(_PROMPT // 2), "a prompt is read in parts")

    def flaw_in_a_batch(self) -> str:
        """Try to decode beside a longer request."""
        if self.failure:
            return f"the model raised {self.failure} when it was tried"
        if self._anywhere(picks_blocks(self._model, self._new_cache)):
            return "its sparse attention picks blocks of rows, which a batch's padding shifts"
        return self._judge(self._beside_a_longer_row, "a longer request shares its batch")

    def flaw_in_a_batch_of_one(self) -> str:
        """Try to decode as a batch's only row, as mlx-vlm does after a hit of its prompt cache."""
        return self._judge(self._as_the_only_row, "it goes on from a cached prompt")

    def _looks_past_its_window(self) -> bool:
        """Return whether a layer asks for a wider mask than its cache keeps rows.

        A token then sees more rows inside a step of a prefill than at the start of one.
        """
        cache = self._new_cache()
        too_wide: list[bool] = []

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
        """The prompt, and then a token for each step of decoding."""
        count = _PROMPT + _STEPS
        return list(self._tokenizer.encode(_TEXT) * count)[:count]

    def _in_parts(self, cut: int) -> Passes:
        cache = self._new_cache()
        prompt = self._tokens[:_PROMPT]
        passes = [self._feed([prompt[:cut]], cache)]
        if prompt[cut:]:
            cache = copy.deepcopy(cache)
            passes.append(self._feed([prompt[cut:]], cache))
        return passes + self._decode(1, cache)

    def _beside_a_longer_row(self) -> Passes:
        prompt = self._tokens[:_PROMPT]
        batch = _merged([self._new_cache(), self._new_cache()])
        prefill = self._feed([prompt[::-1], prompt], batch)
        neighbour = [layer.extract(0) for layer in batch]
        own = [layer.extract(1) for layer in batch]
        lengthen(neighbour, self._padding(neighbour))
        return [prefill, *self._decode(2, _merged([neighbour, own]))]

    def _as_the_only_row(self) -> Passes:
        cache = self._new_cache()
        prefill = self._feed([self._tokens[:_PROMPT]], cache)
        return [prefill, *self._decode(1, _merged([cache]))]

    def _padding(self, cache: Cache) -> int:
        """Return by how many tokens to lengthen a cache that holds the prompt."""
        held = sum(layer.keys.nbytes + layer.values.nbytes for layer in attention_layers(cache))
        memory = max(_MEMORY_SHARE * sum(array.nbytes for array in self._weights), _LEAST_MEMORY)
        tokens = int(memory * _PROMPT / max(held, 1))
        odd_tokens = tokens | 1
        return min(max(odd_tokens, _LEAST_PADDING), _MOST_PADDING)

    def _feed(self, rows: list[list[int]], cache: Cache) -> Any:
        """Run the model on these rows, and return the logits of the last row's last token."""
        output = self._model(mx.array(rows), cache=cache)
        return getattr(output, "logits", output)[-1, -1]

    def _decode(self, rows: int, cache: Cache) -> Passes:
        return [self._feed([[token]] * rows, cache) for token in self._tokens[_PROMPT:]]

    def _compute(self, run: Callable[[], Passes]) -> tuple[Passes, str]:
        """Return the evaluated logits of the decoding steps, or else the name of the error."""
        passes: Passes = []
        failure = ""
        try:
            passes = run()
        except Exception as error:
            failure = type(error).__name__
        if self._anywhere(bool(failure)):
            return [], failure or "an error on another rank"
        needed = passes if self._is_distributed else passes[-_STEPS:]
        try:
            for logits in needed:
                mx.eval(logits)
        except Exception as error:
            return [], type(error).__name__
        finally:
            mx.clear_cache()
        return passes[-_STEPS:], ""

    def _judge(self, run: Callable[[], Passes], when: str) -> str:
        """Return how a run differs from the plain one by more than rounding, if it does."""
        steps, failure = self._compute(run)
        if failure:
            return f"the model raises {failure} when {when}"
        # A fault shows in every step. Rounding can tip the choice of an expert in one.
        change = min(map(_relative_change, steps, self._alone))
        if self._anywhere(not change <= self._rounding()):
            return f"its logits change by {change:.2%} when {when}"
        return ""

    def _rounding(self) -> float:
        """Return how far reordered sums may move the logits.

        The error adds up over the layers like a random walk.
        """
        if any(array.dtype in (mx.bfloat16, mx.float16) for array in self._weights):
            precision = 2 * 2**-7
        else:  # a GPU may multiply float32 with 10 bits
            precision = 2**-15 if mx.default_device() == mx.cpu else 2**-9
        return precision * math.sqrt(max(len(getattr(self._model, "layers", ())), 4))

    def _anywhere(self, holds: bool) -> bool:
        """Return whether something holds on any rank."""
        if not self._is_distributed:
            return holds
        return bool(mx.distributed.all_sum(mx.array(int(holds))))


def _merged(rows: list[Cache]) -> Cache:
    return [layers[0].merge(list(layers)) for layers in zip(*rows, strict=True)]


def _relative_change(logits: Array, right: Array) -> float:
    """Return the spread of the logits' errors, as a share of the spread of the `right` ones."""
    is_barred = mx.isinf(right)  # some models bar tokens with an infinite logit
    logits = mx.where(is_barred, 0, logits.astype(mx.float32))
    right = mx.where(is_barred, 0, right.astype(mx.float32))
    return mx.std(logits - right).item().real / max(mx.std(right).item().real, 1e-30)
