"""The stages of the server's own prompt cache, APC. It keeps blocks of rows, or whole states."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from fixserve import Namespace
from fixserve.upstream import LazyModule, temporarily
from fixserve_patches.mlx.adapter.core import Array, Cache
from fixserve_patches.mlx_vlm.adapter.upstream import CACHE, STAGED, runtime

# These count the bytes that their blocks hold.
MEASURED_BLOCKS = ">=0.6.7"

_APC = Namespace("mlx_vlm.apc", STAGED)
_MANAGER = _APC / "APCManager"
_BLOCK = Namespace("mlx_vlm.apc_storage", MEASURED_BLOCKS) / "APCNode"
_caches: Any = LazyModule(CACHE.path)
_apc: Any = LazyModule(_APC.path)

looking_up = _APC.stage(
    "apc_lookup_plan", "manager ids_list * extra_hash apc_mode safe_lookup_min suffix_is_text_only"
)
storing_state = _MANAGER.stage("store_exact_cache", "token_ids prompt_cache * extra_hash")
storing_blocks = _MANAGER.stage(
    "store_kv_blocks", "token_ids layer_keys layer_values * extra_hash skip_first_n_tokens"
)
filling_block = _BLOCK.stage("set_kv")
emptying_block = _BLOCK.stage("release_components")
# The cache finds where a prompt parts from those that it holds, and makes a checkpoint there.
finding_fork = _MANAGER.on(">=0.8.6").stage("checkpoint_prefix_length", "token_ids * extra_hash")
# The cache measures the free memory, and refuses a request that does not fit it twice.
measuring_headroom = _MANAGER.on(">=0.8.6").stage("_memory_headroom")
# The server hashes all that a prompt holds beside its tokens, to keep such prompts apart.
hashing_media = _APC.stage("semantic_extra_hash", "media")

MANAGER = _MANAGER.seams("disk release clear resident_bytes lookup_prefix stats block_size")
WHOLE_STATES = _MANAGER.seams("_exact_cache lock")
BLOCK_BYTES = _BLOCK.seams("resident_bytes")
HASHING = _APC.seam("semantic_extra_hash", "* image_hash media")


def key_with(extra_hash: int, inputs: dict[str, Any]) -> int:
    """Return a state's key for what is not in its tokens, with these inputs hashed into it."""
    return int(_apc.semantic_extra_hash(image_hash=extra_hash, media=inputs))


def hash_of_pixels(pixel_values: object) -> int:
    """Return the server's hash of some images' content."""
    return int(_apc.hash_image_payload(pixel_values=pixel_values))


def layer_of(keys: Array, values: Array) -> object:
    """Return a layer of a KV cache that holds these rows."""
    layer = _caches.KVCache()
    layer.keys = keys
    layer.values = values
    layer.offset = keys.shape[2]
    return layer


def hit(cache: Cache, held: int, prompt: list[int], extra_hash: int) -> dict[str, object]:
    """Return the result of `looking_up` for a cache that holds `held` tokens of the prompt."""
    return {
        "matched_blocks": [],
        "warm_cache": cache,
        "prefix_len": held,
        "extra_hash": extra_hash,
        "full_input_ids": list(prompt),
    }


class StoredState(NamedTuple):
    """The prompt cache's own clone of a KV cache, to which nothing writes."""

    token_ids: list[int]
    cache: Cache


def stored_state(
    manager: Any, token_ids: list[int], extra_hash: int, short_by_at_most: int = 0
) -> StoredState | None:
    """Return the stored state of these tokens, or of a prefix that is not too short, or None."""
    with manager.lock:
        for entry in reversed(manager._exact_cache.values()):
            count = len(entry.token_ids)
            if entry.extra_hash != extra_hash or count < len(token_ids) - short_by_at_most:
                continue
            if entry.token_ids == tuple(token_ids[:count]):
                return StoredState(list(entry.token_ids), list(entry.prompt_cache))
    return None


def holds_whole_states(manager: Any) -> bool:
    """Return whether the cache has stored a state in one piece, rather than as blocks."""
    return bool(manager._exact_cache)


def has_own_budget() -> bool:
    """Return whether the user has set the cache's limit or its reserve."""
    config = getattr(runtime(), "config", None)
    names = ("apc_memory_max_gb", "apc_memory_reserve_gb")
    return any(getattr(config, name, None) is not None for name in names)


def set_limit(manager: Any, nbytes: int) -> None:
    """Replace the default of a tenth of the working set, in the releases that have a limit."""
    if hasattr(manager, "memory_max_bytes"):
        manager.memory_max_bytes = nbytes


def limited(manager: Any, nbytes: int) -> AbstractContextManager[None]:
    """Lower the cache's limit for a while. It admits no request that is larger than its limit."""
    if not hasattr(manager, "memory_max_bytes"):
        return nullcontext()
    return temporarily(manager, "memory_max_bytes", min(manager.memory_max_bytes, nbytes))


def trim(manager: Any, nbytes: int) -> None:
    """Shrink a cache that holds over `nbytes` to that size. Older releases can only drop all."""
    if hasattr(manager, "memory_max_bytes"):
        with limited(manager, nbytes):
            manager.prepare_prefill(0)
    else:
        manager.clear()
