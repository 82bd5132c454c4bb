"""mlx-vlm's copies of mlx-lm's batch caches. Before it had them, mlx-lm's own fix applies."""

from typing import Any

from fixserve import Fix, record
from fixserve_patches.features.mlx.adapter.cache_shape import (
    CacheMismatchError,
    extend_with_empty,
    find_flaw,
)
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_vlm.adapter.upstream import CACHE, WRITE_POSITION

ID = "mlx-vlm.cache-merge-guard"

_BATCHES = (CACHE / "BatchKVCache", CACHE / "BatchRotatingKVCache")


def _merge(
    wrapped: Wrapped[object], _: object, /, caches: list[Any], *args: object, **kwargs: object
) -> object:
    if flaw := find_flaw(caches):
        record(ID, "refused", f"did not merge a cache: {flaw}")
        raise CacheMismatchError(flaw)
    return wrapped(caches, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="An empty row turns a batch's cache into float32, and a damaged one raises in riddles.",
    remedy="Keeps the type of the filled rows, and refuses a row that disagrees with its offset.",
    affects=">=0.6.4",
    links=("https://github.com/Blaizzy/mlx-vlm/issues/1900",),
    seams=(WRITE_POSITION,),
    wraps=(
        *(batch.wrap("merge", _merge, "caches") for batch in _BATCHES),
        *(batch.wrap("extend", extend_with_empty, "other") for batch in _BATCHES),
    ),
)
