"""Tells, without computing, whether a model's attention picks blocks of its cache's rows.

Left padding moves a row's tokens into other blocks. That shows only thousands of tokens into a
prompt, so it is read from shapes: a choice whose size grows with the cache, but more slowly.
"""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from fixserve_patches.mlx.adapter.cache_shape import lengthen
from fixserve_patches.mlx.adapter.core import Cache, mx

# Past any budget of sparse attention. Caches of these lengths are never evaluated.
_LONG, _LONGER = 2**16, 2**17
_CHOICES = ("argpartition", "argsort", "partition", "topk", "argmax")


def picks_blocks(model: Any, new_cache: Callable[[], Cache]) -> bool:
    try:
        cache, tokens = new_cache(), mx.zeros((1, 2), mx.int32)
        model(tokens, cache=cache)
        if not _is_pending(tokens):  # this model computes as it is called
            return False
        runs = []
        for length in (_LONG, _LONGER):
            lengthen(longer := copy.deepcopy(cache), length)
            with _sizes_of_choices() as sizes:
                model(tokens[:, :1], cache=longer)
            runs.append(sizes)
    except Exception:
        return False  # a run in a batch will tell
    growths = (second - first for first, second in zip(*runs, strict=False))
    return any(growth not in (0, _LONGER - _LONG) for growth in growths)


def _is_pending(array: Any) -> bool:
    mx.export_to_dot(graph := io.StringIO(), array)
    return "->" in graph.getvalue()


@contextmanager
def _sizes_of_choices() -> Iterator[list[int]]:
    core, sizes = import_module("mlx.core"), list[int]()

    def watched(choose: Callable[..., Any]) -> Callable[..., Any]:
        def call(scores: Any, *args: Any, **kwargs: Any) -> Any:
            sizes.append(scores.shape[kwargs.get("axis") or -1])
            return choose(scores, *args, **kwargs)

        return call

    originals = {name: getattr(core, name) for name in _CHOICES}
    vars(core).update({name: watched(choose) for name, choose in originals.items()})
    try:
        yield sizes
    finally:
        vars(core).update(originals)
