"""The server's own prompt cache writes a request with `store: false` to its files.

Keeps the state of a private request in memory only.
"""

from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve.upstream import temporarily
from fixserve_patches.mlx_vlm.adapter import prefix_cache, server, upstream
from fixserve_patches.mlx_vlm.state import generation_state
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.disk.process import DISK

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    serving=True,
    seams=(*server.QUEUED_REQUEST, *prefix_cache.MANAGER),
)


@FIX.before(server.submitting)
def _mark_request(args: Any = None) -> None:
    """Mark the request's arguments, which go with it to the generation thread."""
    if args is not None:
        exchange = current_exchange()
        generation_state(args).may_be_saved = exchange is not None and exchange.may_be_saved


@FIX.after(server.receiving)
def _note_arrivals(result: tuple[list[Any], bool], /, active: bool) -> None:
    """Note for each new prompt whether its state may be saved."""
    if not active:
        DISK.running_prompts.clear()
    arrivals, _ = result
    for request in arrivals:
        token_ids = request.raw_inputs.get("input_ids")
        if token_ids is None:
            continue
        tokens = pack(token_ids.reshape(-1).tolist())
        may_be_saved = generation_state(request.args).may_be_saved
        DISK.running_prompts.add(tokens, request.apc_semantic_hash, may_be_saved=may_be_saved)


@FIX.around(prefix_cache.storing_state, prefix_cache.storing_blocks)
def _store_in_memory_only(
    proceed: Proceed[object], manager: Any, /, token_ids: list[int], extra_hash: int = 0
) -> object:
    # Only one rank sees the client's request, and all ranks must hold the same files.
    if manager.disk is None or upstream.has_ranks():
        return proceed()
    if DISK.running_prompts.may_save(pack(token_ids), extra_hash):
        return proceed()
    FIX.record("repaired", "kept a private request's state off the disk")
    with temporarily(manager, "disk", None):
        return proceed()
