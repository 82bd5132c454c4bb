"""nbytes and empty() of SlidingWindowCache and StaticKVCache raise NotImplementedError.

Reports the bytes that the cache has allocated, and whether it holds a token.
"""

from typing import Any

from fixserve import ModuleFix
from fixserve_patches.mlx_vlm.adapter.upstream import CACHE, REPORT

FIX = ModuleFix(__name__, affects="<0.6.4", links=(REPORT,))


def _nbytes(proceed: object, cache: Any, /) -> int:
    return 0 if cache.keys is None else int(cache.keys.nbytes + cache.values.nbytes)


def _empty(proceed: object, cache: Any, /) -> bool:
    return cache.keys is None or cache.offset == 0


for kind in (CACHE / "SlidingWindowCache", CACHE / "StaticKVCache"):
    FIX.wraps.extend((kind.wrap("nbytes", _nbytes), kind.wrap("empty", _empty)))
