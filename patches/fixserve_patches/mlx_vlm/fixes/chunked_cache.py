"""Llama 4's chunked attention loses up to 255 tokens of its chunk, even in a cold run.

Drops only the rows that lie more than a chunk back.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx.chunked_cache import trim_only_filled_rows
from fixserve_patches.mlx_vlm.adapter import upstream

FIX = ModuleFix(
    __name__,
    affects=">=0.5,<0.8.6",
    wraps=[upstream.CACHE.wrap("ChunkedKVCache.maybe_trim_front", trim_only_filled_rows)],
)
