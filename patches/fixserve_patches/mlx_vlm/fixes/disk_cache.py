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
from fixserve_patches.mlx.adapter.core import Array, Cache
from fixserve_patches.mlx_vlm.adapter import prefix_cache, server, upstream
from fixserve_patches.mlx_vlm.adapter.stored_blocks import StoredBlocks, stored_blocks
from fixserve_patches.mlx_vlm.adapter.types import ResponseGenerator
from fixserve_patches.shared import uvicorn_exit
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import length, pack
from fixserve_patches.shared.disk import folder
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
    seams=(*server.LOADED, *prefix_cache.MANAGER),
    wraps=[uvicorn_exit.at_exit(DISK.write_queue.wait_for_the_loop)],
)

_NOT_WANTED = "Off, as the server's own prompt cache is off or has a disk of its own. See APC_*."


@FIX.after(server.loading)
def _open_shelf(result: object, owner: ResponseGenerator, /) -> None:
    is_wanted = (manager := owner.apc_manager) is not None and manager.disk is None
    set_note(FIX.id, "" if is_wanted and not upstream.has_ranks() else _NOT_WANTED)
    if is_wanted and not upstream.has_ranks():
        names = [owner.model_path, owner.adapter_path]
        settings = [(k, v) for k, v in sorted(vars(owner).items()) if "kv_" in k]
        manager.fixserve_shelf = disk_cache.shelf_for(FIX.id, names, settings)
        manager.fixserve_blank = partial(upstream.new_cache, owner.model.language_model)


@FIX.after(prefix_cache.looking_up)
def _look_up(
    result: Any,
    /,
    manager: Any,
    ids_list: list[int],
    extra_hash: int,
    suffix_is_text_only: Callable[[int], bool],
) -> object:
    """`extra_hash` stands for the prompt's images and its tenant."""
    if not (cache_files := getattr(manager, "fixserve_shelf", None)):
        return None
    prompt, held = pack(ids_list), result["prefix_len"] if result else 0
    own, blank = cache_files.variant(extra_hash), manager.fixserve_blank
    has_more = bool(disk_codec.split(blank())[1])
    with working_on.set(number_of(prompt)):
        found = disk_cache.restore(own, prompt, held, blank, with_checkpoint=has_more)
    found = found if found and suffix_is_text_only(found[1]) else None
    manager.fixserve_start = time.monotonic(), found[1] if found else held, prompt
    if found and result:
        manager.release(result["matched_blocks"])
    return found and prefix_cache.hit(*found, ids_list, extra_hash)


@FIX.after(prefix_cache.finding_fork)
def _find_fork(result: int, manager: Any, /, token_ids: list[int], extra_hash: int = 0) -> int:
    if not (cache_files := getattr(manager, "fixserve_shelf", None)):
        return result
    matches = cache_files.variant(extra_hash).matches(pack(token_ids), "rows")
    return max([result, *(m.shared for m in matches if m.shared < min(m.end, len(token_ids)))])


def _is_wanted(manager: Any, tokens: bytes, extra_hash: int) -> bool:
    has_files = getattr(manager, "fixserve_shelf", None) is not None
    return has_files and DISK.running_prompts.may_save(tokens, extra_hash)


def _keep(
    manager: Any, tokens: bytes, cache: Cache, extra_hash: int, blocks: StoredBlocks | None = None
) -> None:
    cache_files, (body, others) = manager.fixserve_shelf, disk_codec.split(cache)
    snapshot = disk_codec.snapshot_of(cache_files.variant(extra_hash), tokens, body, others)
    if blocks:
        # To share the live rows would make the next pass copy them all.
        snapshot.rows = partial(_encode_blocks, blocks)
    snapshot.anchor -= NEAR
    began, held, prompt = getattr(manager, "fixserve_start", (0, 0, b""))
    if prompt.startswith(tokens):
        cache_files.read_cost.note_computed(length(tokens) - held, time.monotonic() - began)
    DISK.write_queue.add(snapshot)


def _encode_blocks(blocks: StoredBlocks, start: int, stop: int) -> Encoded:
    layers, offset = blocks.around(start, stop)
    return disk_codec.encode_rows(layers, start - offset, stop - offset)


@FIX.before(prefix_cache.storing_state)
def _keep_state(
    manager: Any, /, token_ids: list[int], prompt_cache: Cache, extra_hash: int = 0
) -> None:
    tokens = pack(token_ids)
    if _is_wanted(manager, tokens, extra_hash):
        # Copying an array shares its memory until one side is written to.
        _keep(manager, tokens, copy.deepcopy([*prompt_cache]), extra_hash)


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
    if layer_keys and _is_wanted(manager, pack(token_ids), extra_hash):
        cache = [*map(prefix_cache.layer_of, *copy.deepcopy([layer_keys, layer_values]))]
        tokens = token_ids[: layer_keys[0].shape[2]]
        blocks = stored_blocks(manager, tokens, extra_hash, layer_keys, layer_values)
        _keep(manager, pack(tokens), cache, extra_hash, blocks)


@FIX.around(server.receiving)
def _write_when_idle(
    proceed: Proceed[tuple[object, bool]], owner: ResponseGenerator, /, active: bool
) -> object:
    DISK.write_queue.tick(is_busy=active, is_wanted=lambda: not owner.requests.empty())
    _, is_stopping = received = proceed()
    if is_stopping:  # once the loop has ended, its thread can compute nothing
        DISK.write_queue.flush()
    return received
