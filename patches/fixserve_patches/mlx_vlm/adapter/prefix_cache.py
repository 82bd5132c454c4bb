"""The stages of the server's own prompt cache, APC. It keeps blocks of rows, or whole states."""

import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from fixserve import Namespace
from fixserve.upstream import LazyModule, temporarily
from fixserve_patches.mlx.adapter.core import Array, Cache
from fixserve_patches.mlx_vlm.adapter.upstream import CACHE, SERVER, STAGED

_APC = Namespace("mlx_vlm.apc", STAGED)
_MANAGER = _APC / "APCManager"
_ORDER = "memory-budget disk-cache private-requests"
_caches: Any = LazyModule(CACHE.path)
_apc: Any = LazyModule(_APC.path)

looking_up = _APC.stage(
    "apc_lookup_plan",
    "manager ids_list * extra_hash apc_mode safe_lookup_min suffix_is_text_only",
    order="disk-cache memory-budget",
)
storing_state = _MANAGER.stage("store_exact_cache", "token_ids prompt_cache * extra_hash", _ORDER)
storing_blocks = _MANAGER.stage(
    "store_kv_blocks", "token_ids layer_keys layer_values * extra_hash skip_first_n_tokens", _ORDER
)
# Where a prompt leaves those that it holds. It makes a checkpoint there.
finding_fork = _MANAGER.on(">=0.8.6").stage("checkpoint_prefix_length", "token_ids * extra_hash")
# The free memory that it sees. It refuses a request that does not fit that twice.
measuring_headroom = _MANAGER.on(">=0.8.6").stage("_memory_headroom")
# Names all that a prompt holds beside its tokens. The caches keep prompts apart by that.
naming_media = _APC.stage("semantic_extra_hash", "media")
MANAGER = _MANAGER.seams("disk release clear resident_bytes lookup_prefix stats block_size")
WHOLE_STATES = _MANAGER.seam("_exact_cache")
HASHING = _APC.seam("semantic_extra_hash", "* image_hash media")


def key_with(extra_hash: int, inputs: dict[str, Any]) -> int:
    """Return a state's key for what is not in its tokens, with these inputs hashed into it."""
    return int(_apc.semantic_extra_hash(image_hash=extra_hash, media=inputs))


def hash_of_pixels(pixel_values: object) -> int:
    return int(import_module(_APC.path).hash_image_payload(pixel_values=pixel_values))


def layer_of(keys: Array, values: Array) -> object:
    layer = _caches.KVCache()
    layer.keys, layer.values, layer.offset = keys, values, keys.shape[2]
    return layer


def hit(cache: Cache, held: int, prompt: list[int], extra_hash: int) -> dict[str, object]:
    """What `looking_up` gives for a cache that is ready to use."""
    known = {"prefix_len": held, "extra_hash": extra_hash, "full_input_ids": list(prompt)}
    return {"matched_blocks": [], "warm_cache": cache, **known}


def holds_whole_states(manager: Any) -> bool:
    """Returns whether it has stored a state in one piece, rather than as blocks."""
    return bool(manager._exact_cache)


def has_own_budget() -> bool:
    """Returns whether the user has set the cache's limit or its reserve."""
    runtime = getattr(sys.modules.get(f"{SERVER}.runtime"), "runtime", None)
    config = getattr(runtime, "config", None)
    names = ("apc_memory_max_gb", "apc_memory_reserve_gb")
    return any(getattr(config, name, None) is not None for name in names)


def set_limit(manager: Any, nbytes: int) -> None:
    """Replaces the default of a tenth of the working set, in the releases that have a limit."""
    if hasattr(manager, "memory_max_bytes"):
        manager.memory_max_bytes = nbytes


def limited(manager: Any, nbytes: int) -> AbstractContextManager[None]:
    """Only for a while, as it would admit no request that is larger than its limit."""
    if not hasattr(manager, "memory_max_bytes"):
        return nullcontext()
    return temporarily(manager, "memory_max_bytes", min(manager.memory_max_bytes, nbytes))


def trim(manager: Any, nbytes: int) -> None:
    """Only later releases can drop a part."""
    if manager.resident_bytes() <= nbytes:
        return
    if hasattr(manager, "memory_max_bytes"):
        with limited(manager, nbytes):
            manager.prepare_prefill(0)
    else:
        manager.clear()
