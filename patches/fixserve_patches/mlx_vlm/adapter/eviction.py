"""Takes states out of the server's own prompt cache, and leaves those on disk alone."""

from collections.abc import Sequence
from typing import Any

from fixserve import Namespace
from fixserve_patches.mlx_vlm.adapter.upstream import STAGED
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.own_caches import own_caches

_APC = Namespace("mlx_vlm.apc", STAGED)
SEAMS = (_APC / "APCManager").seams("_exact_cache pool hash_table block_size lock")


def evict_all_but(manager: Any, prompts: Sequence[list[int]]) -> None:
    """Keep only the states and blocks that these prompts would go on from, or that are in use."""
    size = manager.block_size
    own_blocks = {
        tuple(prompt[start : start + size])
        for prompt in prompts
        for start in range(0, len(prompt), size)
    }
    with manager.lock:
        states = {key: pack(entry.token_ids) for key, entry in manager._exact_cache.items()}
        kept = own_caches(list(states.values()), [pack(prompt) for prompt in prompts])
        for key, tokens in states.items():
            if tokens not in kept:
                del manager._exact_cache[key]
        for block in manager.pool:
            if block.token_ids and not block.ref_cnt and block.token_ids not in own_blocks:
                manager.hash_table.pop(block.block_hash, None)
                block.block_hash = None
                block.token_ids = ()
                block.release_components()
