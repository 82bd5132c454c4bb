"""Two cache classes tell their size, and whether they are empty."""

from typing import Any

from fixserve import Fix
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_vlm.adapter.upstream import CACHE, REPORT

ID = "mlx-vlm.cache-sizes"


def _nbytes(_: Wrapped[Any], cache: Any, /) -> int:
    return 0 if cache.keys is None else int(cache.keys.nbytes + cache.values.nbytes)


def _empty(_: Wrapped[Any], cache: Any, /) -> bool:
    return cache.keys is None or cache.offset == 0


FIX = Fix(
    id=ID,
    symptom="nbytes and empty() of SlidingWindowCache and StaticKVCache raise NotImplementedError.",
    remedy="Reports the bytes that the cache has allocated, and whether it holds a token.",
    affects="<0.6.4",
    links=(REPORT,),
    wraps=tuple(
        CACHE.wrap(f"{kind}.{name}", wrapper)
        for kind in ("SlidingWindowCache", "StaticKVCache")
        for name, wrapper in (("nbytes", _nbytes), ("empty", _empty))
    ),
)
