"""nbytes and empty() of SlidingWindowCache and StaticKVCache raise NotImplementedError.

Reports the bytes that the cache has allocated, and whether it holds a token.
"""

from typing import Any

from fixserve import ModuleFix
from fixserve_patches.mlx_vlm.adapter.upstream import CACHE, REPORT

FIX = ModuleFix(__name__, affects="<0.6.4", links=(REPORT,))

_CACHES = (CACHE / "SlidingWindowCache", CACHE / "StaticKVCache")


@FIX.around(*(kind.function("nbytes") for kind in _CACHES))
def _nbytes(proceed: object, cache: Any, /) -> int:
    return 0 if cache.keys is None else int(cache.keys.nbytes + cache.values.nbytes)


@FIX.around(*(kind.function("empty") for kind in _CACHES))
def _empty(proceed: object, cache: Any, /) -> bool:
    return cache.keys is None or cache.offset == 0
