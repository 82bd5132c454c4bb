"""After a restart or a crash, every prompt is read again.

Writes what the server's own prompt cache stores to disk while it is idle, and resumes from there
where that is quicker than computing.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fixserve import ModuleFix, Proceed, set_note
from fixserve.journal.reporting import working_on
from fixserve_patches.mlx import disk_cache, disk_codec
from fixserve_patches.mlx.adapter.cache_shape import layers_of
from fixserve_patches.mlx.adapter.core import Array, Cache
from fixserve_patches.mlx_vlm.adapter import prefix_cache, server, upstream
from fixserve_patches.mlx_vlm.adapter.stored_blocks import StoredBlocks, stored_blocks
from fixserve_patches.mlx_vlm.adapter.types import ResponseGenerator
from fixserve_patches.mlx_vlm.state import PrefillStart, model_state, share_model_state
from fixserve_patches.shared import uvicorn_exit
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import length, pack
from fixserve_patches.shared.disk import folder
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.process import DISK
from fixserve_patches.shared.disk.states import Encoded
from fixserve_patches.shared.recent_prompts import number_of

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    serving=True,
    setting="disk_cache_bytes",
    notice=folder.notice,
    requires=("mlx-vlm.private-requests", "mlx-vlm.media-cache"),
    seams=(*server.LOADED, *prefix_cache.MANAGER, *prefix_cache.WHOLE_STATES),
    wraps=[uvicorn_exit.at_exit(DISK.write_queue.wait_for_the_loop)],
)

_MOST_TOKENS_LEFT_OUT = 64
_NOT_WANTED = "Off, as the server's own prompt cache is off or has a disk of its own. See APC_*."


@FIX.after(server.loading)
def _open_files(result: object, owner: ResponseGenerator, /) -> None:
    manager = owner.apc_manager
    if manager is None or manager.disk is not None or upstream.has_ranks():
        set_note(FIX.id, _NOT_WANTED)
        return
    set_note(FIX.id, "")
    names = [owner.model_path, owner.adapter_path]
    settings = [(name, value) for name, value in sorted(vars(owner).items()) if "kv_" in name]
    model = share_model_state(owner)
    model.cache_files = disk_cache.cache_files_for(FIX.id, names, settings)
    model.language_model = owner.model.language_model


@FIX.after(prefix_cache.looking_up)
def _restore(
    result: Any,
    /,
    manager: Any,
    ids_list: list[int],
    extra_hash: int,
    suffix_is_text_only: Callable[[int], bool],
) -> object:
    """Restore a longer prefix from disk than the server has found in memory, if there is one.

    `extra_hash` stands for the prompt's images and its tenant.
    """
    model = model_state(manager)
    if model.cache_files is None:
        return None
    prompt = pack(ids_list)
    in_memory = result["prefix_len"] if result else 0
    files = model.cache_files.variant(extra_hash)
    new_cache = partial(upstream.new_cache, model.language_model)
    _, other_layers = disk_codec.split(new_cache())
    with working_on.set(number_of(prompt)):
        restored = disk_cache.restore(
            files, prompt, in_memory, new_cache, with_checkpoint=bool(other_layers)
        )
    if restored is not None:
        cache, position = restored
        if suffix_is_text_only(position):
            model.prefill_start = PrefillStart(prompt, position, time.monotonic())
            if result:
                manager.release(result["matched_blocks"])
            return prefix_cache.hit(cache, position, ids_list, extra_hash)
    model.prefill_start = PrefillStart(prompt, in_memory, time.monotonic())
    return None


@FIX.after(prefix_cache.finding_fork)
def _find_fork(result: int, manager: Any, /, token_ids: list[int], extra_hash: int = 0) -> int:
    """Have the server also make a checkpoint where a prompt parts from those on disk."""
    cache_files = model_state(manager).cache_files
    if cache_files is None:
        return result
    matches = cache_files.variant(extra_hash).matches(pack(token_ids), "rows")
    forks = [match.shared for match in matches if match.shared < min(match.end, len(token_ids))]
    return max([result, *forks])


@FIX.after(prefix_cache.storing_state)
def _keep_state(
    result: object, manager: Any, /, token_ids: list[int], prompt_cache: Cache, extra_hash: int = 0
) -> None:
    """Queue for the disk a state that the server was to store in one piece."""
    if cache_files := _files_for(manager, token_ids, extra_hash):
        clone = prefix_cache.stored_state(manager, token_ids, extra_hash)
        # The server may have had no room for a clone, and some releases dequantize theirs.
        if clone and _classes_in(clone.cache) == _classes_in(prompt_cache):
            cache = clone.cache
        else:
            # This shares the running cache's memory, until the next pass writes to it.
            cache = copy.deepcopy(list(prompt_cache))
        _queue(manager, cache_files, pack(token_ids), cache, extra_hash)
    _keep_within_budget(manager)


@FIX.after(prefix_cache.storing_blocks)
def _keep_rows(
    result: object,
    manager: Any,
    /,
    token_ids: list[int],
    layer_keys: list[Array],
    layer_values: list[Array],
    extra_hash: int = 0,
) -> None:
    """Queue for the disk the rows that the server was to store in blocks."""
    cache_files = _files_for(manager, token_ids, extra_hash)
    if cache_files and layer_keys:
        tokens = token_ids[: layer_keys[0].shape[2]]
        blocks = stored_blocks(manager, tokens, extra_hash, layer_keys, layer_values)
        # The server keeps a very long prompt in one piece instead, without its last few tokens.
        clone = prefix_cache.stored_state(manager, tokens, extra_hash, _MOST_TOKENS_LEFT_OUT)
        if clone and not blocks:
            _queue(manager, cache_files, pack(clone.token_ids), clone.cache, extra_hash)
        else:
            keys, values = copy.deepcopy([layer_keys, layer_values])
            cache = list(map(prefix_cache.layer_of, keys, values))
            _queue(manager, cache_files, pack(tokens), cache, extra_hash, blocks)
    _keep_within_budget(manager)


def _files_for(manager: Any, token_ids: list[int], extra_hash: int) -> CacheFiles | None:
    """Return the model's cache files, or None if it has none or these tokens may not be saved."""
    cache_files = model_state(manager).cache_files
    if cache_files is None or not DISK.running_prompts.may_save(pack(token_ids), extra_hash):
        return None
    return cache_files


def _classes_in(cache: Cache) -> list[type]:
    return [type(layer) for layer in layers_of(cache)]


def _queue(
    manager: Any,
    cache_files: CacheFiles,
    tokens: bytes,
    cache: Cache,
    extra_hash: int,
    blocks: StoredBlocks | None = None,
) -> None:
    """Have a state written once the server is idle, and note how long its prefill took."""
    row_layers, other_layers = disk_codec.split(cache)
    files = cache_files.variant(extra_hash)
    snapshot = disk_codec.snapshot_of(files, tokens, row_layers, other_layers)
    if blocks:
        # To share the live rows would make the next pass copy them all.
        snapshot.rows = partial(_encode_blocks, blocks)
    snapshot.anchor -= NEAR
    start = model_state(manager).prefill_start
    if start is not None and start.prompt.startswith(tokens):
        computed = length(tokens) - start.cached
        cache_files.read_cost.note_computed(computed, time.monotonic() - start.time)
    DISK.write_queue.add(snapshot)


def _encode_blocks(blocks: StoredBlocks, start: int, stop: int) -> Encoded:
    layers, offset = blocks.around(start, stop)
    return disk_codec.encode_rows(layers, start - offset, stop - offset)


def _keep_within_budget(manager: Any) -> None:
    """Let go of the queued states that have no room, before the next pass copies any of them."""
    if budget := model_state(manager).budget:
        budget.trim_write_queue(budget.room_while_storing())


@FIX.around(server.receiving)
def _write_when_idle(
    proceed: Proceed[tuple[object, bool]], owner: ResponseGenerator, /, active: bool
) -> object:
    DISK.write_queue.tick(is_busy=active, is_wanted=lambda: not owner.requests.empty())
    arrivals, is_stopping = proceed()
    if is_stopping:  # once the loop has ended, its thread can compute nothing
        DISK.write_queue.flush()
    return arrivals, is_stopping
