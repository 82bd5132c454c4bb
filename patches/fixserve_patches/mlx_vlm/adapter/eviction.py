"""Takes states out of the server's own prompt cache, and leaves those on disk alone."""

from collections.abc import Sequence
from typing import Any

from fixserve import Namespace
from fixserve_patches.mlx_vlm.adapter.upstream import STAGED
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.own_caches import own_caches

_APC = Namespace("mlx_vlm.apc", STAGED)
SEAMS = (_APC / "APCManager").seams("_exact_cache pool hash_table block_size lock")
MAKING_WAY = (_APC / "APCManager").seams(
    "lookup_prefix release _free_head _free_remove _free_push _exact_cache_max"
)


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
                _empty(manager, block)


def stored_states(manager: Any) -> list[bytes]:
    """Return the tokens of each state that is stored in one piece."""
    with manager.lock:
        return [pack(entry.token_ids) for entry in manager._exact_cache.values()]


def next_to_be_lost(manager: Any) -> list[bytes]:
    """Return the state that one more would push out, unless the blocks hold its tokens too."""
    with manager.lock:
        oldest = next(iter(manager._exact_cache.values()), None)
        if oldest is None or len(manager._exact_cache) < manager._exact_cache_max:
            return []
        blocks, held = manager.lookup_prefix(list(oldest.token_ids), oldest.extra_hash)
        manager.release(blocks)
        return [pack(oldest.token_ids)] if len(oldest.token_ids) - held > manager.block_size else []


def has_evicted(manager: Any) -> bool:
    """Return whether the cache has dropped anything. It does not count whole states that go."""
    stats = manager.stats
    has_dropped_states = getattr(stats, "exact_stores", 0) > len(manager._exact_cache)
    return bool(has_dropped_states or stats.evictions)


def make_way(manager: Any, outdated: list[int], extra_hash: int, shared: int, count: int) -> bool:
    """See that `count` more tokens can be stored in blocks with no loss to another conversation.

    If need be, an `outdated` prompt gives up its blocks past the first `shared` tokens. Return
    False, with nothing changed, if that would not be enough.
    """
    with manager.lock:
        needed = count // manager.block_size + 1
        unused = sum(block.block_hash is None for block in manager.pool)
        if unused < needed:
            blocks, _ = manager.lookup_prefix(outdated, extra_hash)
            manager.release(blocks)
            own = blocks[shared // manager.block_size :]
            if unused + len(own) < needed:
                return False
            for block in own:
                _empty(manager, block)
        # The server takes its idle blocks in the order of their last use, even past empty ones.
        for block in _idle_blocks(manager):
            if block.block_hash is not None:
                manager._free_remove(block)
                manager._free_push(block)
    return True


def _idle_blocks(manager: Any) -> list[Any]:
    blocks = []
    block = manager._free_head
    while block is not None:
        blocks.append(block)
        block = block.next
    return blocks


def _empty(manager: Any, block: Any) -> None:
    manager.hash_table.pop(block.block_hash, None)
    block.block_hash = None
    block.token_ids = ()
    block.release_components()
