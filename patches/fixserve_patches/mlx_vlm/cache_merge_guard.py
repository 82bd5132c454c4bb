"""mlx-vlm's copies of mlx-lm's batch caches. Before it had them, mlx-lm's own fix applies."""

from typing import Any

from fixserve import Fix, Wrap, record
from fixserve_patches.mlx_shared.cache_shape import CacheMismatchError, extend_with_empty, find_flaw
from fixserve_patches.mlx_vlm.upstream import CACHE, Wrapped

ID = "mlx-vlm.cache-merge-guard"


def _merge(wrapped: Wrapped, _: Any, /, caches: list[Any], *args: Any, **kwargs: Any) -> Any:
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
    wraps=tuple(
        wrap
        for batch in (f"{CACHE}:BatchKVCache", f"{CACHE}:BatchRotatingKVCache")
        for wrap in (
            Wrap(f"{batch}.merge", _merge, parameters=("caches",)),
            Wrap(f"{batch}.extend", extend_with_empty, parameters=("other",)),
        )
    ),
)
