"""Takes prompt caches out of memory when it has run out, and leaves those on disk alone."""

from collections.abc import Sequence
from typing import Any

from fixserve_patches.features.checkpoints.store import CheckpointStore
from fixserve_patches.features.checkpoints.tokens import length, pack
from fixserve_patches.features.disk.backlog import BACKLOG
from fixserve_patches.features.mlx.recovery import own_caches
from fixserve_patches.mlx_lm.adapter.store import remove_entry
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, ONE_STAGE, SERVER, STAGED

SEAMS = (
    *(CACHE / "LRUPromptCache").on(STAGED).seams("_trie _lru _n_bytes _n_bytes_by_type"),
    *(SERVER / "LRUPromptCache").on(ONE_STAGE).seams("_delete _lru"),
)


def evict_all_but(store: Any, model: object, prompts: Sequence[Sequence[int]]) -> None:
    """Keep only the caches and checkpoints that these prompts would go on from."""
    BACKLOG.write()  # it holds on to the states that it has yet to save
    for queue, key in entries_of_others(store, prompts):
        if hasattr(store, "_trie"):
            remove_entry(store, *key)
        else:
            queue.remove(key)
            store._delete(*key)
    if checkpoints := getattr(store, "fixserve_checkpoints", None):
        _keep_checkpoints(checkpoints, model, [pack(prompt) for prompt in prompts])


def entries_of_others(store: Any, prompts: Sequence[Sequence[int]]) -> list[tuple[Any, Any]]:
    """Return the queue and the key of each entry that none of the prompts would go on from."""
    entries = [(queue, key) for queue in _queues(store) for key in queue]
    kept = own_caches([pack(key[1]) for _, key in entries], [pack(prompt) for prompt in prompts])
    return [(queue, key) for queue, key in entries if pack(key[1]) not in kept]


def _queues(store: Any) -> list[Any]:
    """Return the queues of keys, of which later releases have one for each type of cache."""
    if not hasattr(store._lru, "__dict__"):
        return [store._lru]
    held = vars(store._lru).values()
    groups = (each.values() if isinstance(each, dict) else [each] for each in held)
    return [queue for group in groups for queue in group if hasattr(queue, "popleft")]


def _keep_checkpoints(checkpoints: CheckpointStore, model: object, prompts: list[bytes]) -> None:
    nearest = (checkpoints.nearest(model, prompt) for prompt in prompts)
    own = {found[0] for found in nearest if found}
    checkpoints.clear()
    for conversation in own:
        if conversation.body is not None:
            checkpoints.finish(conversation, length(conversation.tokens), conversation.body)
