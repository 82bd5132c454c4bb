"""The stages of mlx-lm's store of prompt caches, which hosts use as well as its server."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from fixserve import Proceed, attached
from fixserve.seam import Stage
from fixserve_patches.mlx.adapter.core import Cache
from fixserve_patches.mlx_lm.adapter.server import Job, current_job
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, ONE_STAGE, SERVER, STAGED
from fixserve_patches.shared.checkpoints.recording import new_store
from fixserve_patches.shared.checkpoints.store import CheckpointStore
from fixserve_patches.shared.disk.process import DISK

_STORES = ((SERVER / "LRUPromptCache").on(ONE_STAGE), (CACHE / "LRUPromptCache").on(STAGED))


class Store(Protocol):
    """mlx-lm's `LRUPromptCache`. Releases with stages have the private names."""

    max_size: int
    _trie: Any
    _lru: Any
    _n_bytes: int
    _n_bytes_by_type: dict[str, int]

    def fetch_nearest_cache(self, model: object, tokens: list[int]) -> tuple[Any, list[int]]: ...
    def insert_cache(self, model: object, tokens: list[int], cache: Cache, /) -> None: ...


@dataclass
class Entry:
    """A cache that is found or stored, with its key. `job` is None outside the server."""

    job: Job | None
    model: object
    tokens: list[int]
    cache: Cache | None = None
    # How many of the tokens a found cache holds.
    held: int = 0

    def miss(self) -> None:
        self.cache, self.held = None, 0


# Searches the store for these tokens, and makes the entry what it finds.
Search = Callable[[list[int]], None]


def _job_of(store: object) -> Job | None:
    return job if (job := current_job()) and job.server.prompt_cache is store else None


def _fetch(proceed: Proceed[Any], store: object, /, model: object, tokens: list[int]) -> object:
    entry = Entry(_job_of(store), model, tokens)

    def search(key: list[int]) -> None:
        entry.cache, rest = proceed(tokens=key)
        entry.held = len(key) - len(rest)

    outermost: Search = search
    for step in reversed(searching.steps):
        outermost = partial(step, entry, outermost)
    if not (entry.job and entry.job.cold):
        outermost(tokens)
    for note in found.steps:
        note(entry)
    return entry.cache, tokens[entry.held :]


def _insert(
    proceed: Proceed[None], store: object, /, model: object, tokens: list[int], prompt_cache: Cache
) -> None:
    entry = Entry(_job_of(store), model, tokens, prompt_cache)
    if all(step(entry) for step in storing.steps):
        proceed(tokens=entry.tokens, prompt_cache=entry.cache)
        for note in stored.steps:
            note(entry)


_FETCH = [store.wrap("fetch_nearest_cache", _fetch) for store in _STORES]
# Each step calls the search of the next, and may mend what that finds.
searching: Stage[Callable[[Entry, Search, list[int]], None]] = Stage(
    *_FETCH,
    order="checkpoint-rescue disk-cache memory-budget exact-cache-hit cache-merge-guard safe-trim",
)
found: Stage[Callable[[Entry], None]] = Stage(*_FETCH)
_INSERT = [store.wrap("insert_cache", _insert) for store in _STORES]
# A step returns whether to store the entry.
storing: Stage[Callable[[Entry], bool]] = Stage(
    *_INSERT,
    order="batch-probe draft-cache-key cache-merge-guard disk-cache memory-budget",
)
stored: Stage[Callable[[Entry], None]] = Stage(*_INSERT, order="memory-budget graceful-decode")


def byte_limit(job: Job) -> int | None:
    """What --prompt-cache-bytes says."""
    return getattr(job.provider.cli_args, "prompt_cache_bytes", None)


def checkpoints_in(job: Job) -> CheckpointStore:
    return attached(job.server.prompt_cache, "checkpoints", lambda: new_store(byte_limit(job)))


REMOVAL = (CACHE / "LRUPromptCache").seams("_trie _lru _n_bytes _n_bytes_by_type")


def remove_entry(store: Store, model: object, tokens: list[int]) -> None:
    """If the store has it."""
    if store._trie.search(model, tokens).exact is not None:
        entry = store._trie.pop(model, tokens)
        store._lru.remove(model, tokens)
        store._n_bytes -= entry.nbytes
        store._n_bytes_by_type[entry.cache_type] -= entry.nbytes


EVICTION = (
    *(SERVER / "LRUPromptCache").on(ONE_STAGE).seams("_delete _lru"),
    *(CACHE / "LRUPromptCache").on(STAGED).seams("_trie _lru _n_bytes _n_bytes_by_type"),
)


def keys_in(store: Any) -> list[tuple[object, list[int]]]:
    """Returns the model and the very list of tokens under which each entry was stored."""
    return [key for queue in _queues_in(store._lru) for key in queue]


def _queues_in(order: Any) -> list[Any]:
    """The oldest release has one queue of keys, and later ones have one for each type of cache."""
    if isinstance(order, deque):
        return [order]
    groups = (each.values() if isinstance(each, dict) else [each] for each in vars(order).values())
    return [queue for group in groups for queue in group if isinstance(queue, deque)]


def evict(store: Any, model: object, tokens: list[int]) -> None:
    """Drops an entry that the store has, on any release."""
    if hasattr(store, "_trie"):
        remove_entry(store, model, tokens)
        return
    if isinstance(store._lru, deque):
        store._lru.remove((model, tokens))
    else:
        store._lru.remove(model, tokens)
    store._delete(model, tokens)


def empty_store(store: Any) -> None:
    DISK.write_queue.clear()
    if checkpoints := getattr(store, "fixserve_checkpoints", None):
        checkpoints.clear()
    if hasattr(store, "trim_to"):
        store.trim_to(n_sequences=0)
    else:
        type(store).__init__(store, store.max_size)
