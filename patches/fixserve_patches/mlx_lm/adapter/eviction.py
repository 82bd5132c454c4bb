"""Takes prompt caches out of memory when it has run out, and leaves those on disk alone."""

from collections.abc import Sequence
from typing import Any

from fixserve_patches.mlx_lm.adapter.state import store_state
from fixserve_patches.mlx_lm.adapter.store import evict, keys_in
from fixserve_patches.shared.checkpoints.store import CheckpointStore
from fixserve_patches.shared.checkpoints.tokens import length, pack
from fixserve_patches.shared.disk.process import DISK
from fixserve_patches.shared.own_caches import own_caches


def evict_all_but(store: Any, model: object, prompts: Sequence[Sequence[int]]) -> None:
    """Keep only the caches and checkpoints that these prompts would go on from."""
    DISK.write_queue.write()  # it holds on to the states that it has yet to save
    for key in entries_of_others(store, prompts):
        evict(store, *key)
    checkpoints = store_state(store).checkpoints
    if checkpoints is not None:
        _keep_checkpoints(checkpoints, model, [pack(prompt) for prompt in prompts])


def entries_of_others(
    store: Any, prompts: Sequence[Sequence[int]]
) -> list[tuple[object, list[int]]]:
    """Return the model and the tokens of each entry that none of the prompts would go on from."""
    keys = keys_in(store)
    kept = own_caches([pack(tokens) for _, tokens in keys], [pack(prompt) for prompt in prompts])
    return [(model, tokens) for model, tokens in keys if pack(tokens) not in kept]


def forget(store: Any, tokens: list[int]) -> None:
    """Take the entry of these tokens out of the store, and see that it is not written to disk."""
    packed = pack(tokens)
    unwritten = [snapshot for snapshot in DISK.write_queue.snapshots if snapshot.tokens == packed]
    DISK.write_queue.release(unwritten, write=False)
    for model, key in keys_in(store):
        if key is tokens:
            evict(store, model, key)


def _keep_checkpoints(checkpoints: CheckpointStore, model: object, prompts: list[bytes]) -> None:
    """Drop every conversation but those that are nearest to these prompts."""
    nearest = (checkpoints.nearest(model, prompt) for prompt in prompts)
    kept = {found[0] for found in nearest if found}
    checkpoints.clear()
    for conversation in kept:
        if conversation.body is not None:
            checkpoints.finish(conversation, length(conversation.tokens), conversation.body)
