"""An empty row turns a batch's cache into float32, and a damaged one raises in riddles.

Keeps the type of the filled rows, and refuses a row that disagrees with its offset.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx.adapter import cache_shape
from fixserve_patches.mlx.adapter.core import Cache
from fixserve_patches.mlx_vlm.adapter.upstream import CACHE, ISSUES, WRITE_POSITION

# These releases have copies of mlx-lm's classes. Before them, mlx-lm's own fix applies.
FIX = ModuleFix(__name__, affects=">=0.6.4", links=(f"{ISSUES}/1900",), seams=(WRITE_POSITION,))

_BATCH_CACHES = (CACHE / "BatchKVCache", CACHE / "BatchRotatingKVCache")


@FIX.before(*(kind.function("merge") for kind in _BATCH_CACHES))
def _refuse_damaged(caches: Cache) -> None:
    if flaw := cache_shape.find_flaw(caches):
        FIX.record("refused", f"did not merge a cache: {flaw}")
        raise cache_shape.CacheMismatchError(flaw)


FIX.around(*(kind.function("extend") for kind in _BATCH_CACHES))(cache_shape.extend_with_empty)
