"""Tells, without computing, whether a model's attention picks blocks of its cache's rows.

Left padding moves a row's tokens into other blocks. That shows only thousands of tokens into a
prompt, so it is read from shapes: a choice whose size grows with the cache, but more slowly.
"""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from fixserve import temporarily
from fixserve_patches.mlx.adapter.cache_shape import lengthen
from fixserve_patches.mlx.adapter.core import Cache, mx

# These lengths are past any budget of sparse attention. Such caches are never evaluated.
_LONG = 2**16
_LONGER = 2**17
_CHOICES = ("argpartition", "argsort", "partition", "topk", "argmax")


def picks_blocks(model: Any, new_cache: Callable[[], Cache]) -> bool:
    """Return whether the model's attention is seen to pick blocks of rows."""
    try:
        cache = new_cache()
        tokens = mx.zeros((1, 2), mx.int32)
        model(tokens, cache=cache)
        if not _is_pending(tokens):  # this model computes as it is called
            return False
        runs = []
        for length in (_LONG, _LONGER):
            longer = copy.deepcopy(cache)
            lengthen(longer, length)
            with _sizes_of_choices() as sizes:
                model(tokens[:, :1], cache=longer)
            runs.append(sizes)
    except Exception:
        return False  # the trial in a batch will show any fault
    growths = (second - first for first, second in zip(*runs, strict=False))
    return any(growth not in (0, _LONGER - _LONG) for growth in growths)


def _is_pending(array: Any) -> bool:
    """Return whether an array has yet to be computed."""
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "->" in graph.getvalue()


@contextmanager
def _sizes_of_choices() -> Iterator[list[int]]:
    """Collect among how many scores each call of MLX's sorting functions chooses."""
    core = import_module("mlx.core")
    sizes: list[int] = []

    def watched(choose: Callable[..., Any]) -> Callable[..., Any]:
        def call(scores: Any, *args: Any, **kwargs: Any) -> Any:
            sizes.append(scores.shape[kwargs.get("axis") or -1])
            return choose(scores, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in _CHOICES:
            stack.enter_context(temporarily(core, name, watched(getattr(core, name))))
        yield sizes
