"""The prompt cache measures every layer of every block, many times for each request.

Measures a block once, when it is filled.
"""

from typing import Any

from fixserve import ModuleFix
from fixserve_patches.mlx_vlm.adapter import prefix_cache

FIX = ModuleFix(__name__, affects=prefix_cache.MEASURED_BLOCKS, seams=prefix_cache.BLOCK_BYTES)


@FIX.after(prefix_cache.filling_block, prefix_cache.emptying_block)
def _measure(result: object, block: Any, /) -> None:
    """Give a block that was filled or emptied a `resident_bytes` that knows its answer."""
    nbytes = type(block).resident_bytes(block)
    # A wrapper on the class would cost more than this, for each of thousands of blocks.
    block.resident_bytes = lambda: nbytes
