"""The stages of mlx-lm's store of prompt caches, which hosts use as well as its server."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from fixserve import Proceed
from fixserve.seam import Stage
from fixserve_patches.mlx.adapter.core import Cache
from fixserve_patches.mlx_lm.adapter.server import Job, current_job
from fixserve_patches.mlx_lm.adapter.state import store_state
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, ONE_STAGE, SERVER, STAGED
from fixserve_patches.shared.checkpoints.recording import new_store
from fixserve_patches.shared.checkpoints.store import CheckpointStore
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.disk.process import DISK

_ONE_STAGE_STORE = (SERVER / "LRUPromptCache").on(ONE_STAGE)
_STAGED_STORE = (CACHE / "LRUPromptCache").on(STAGED)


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
    # The size of a stored cache, once the memory budget has measured it.
    nbytes: int = 0

    def miss(self) -> None:
        """Give up the cache that was found."""
        self.cache = None
        self.held = 0


# Searches the store for these tokens, and puts what it finds into the entry.
Search = Callable[[list[int]], None]


def _job_of(store: object) -> Job | None:
    """Return the current job, if this is its server's store."""
    job = current_job()
    return job if job and job.server.prompt_cache is store else None


def _fetch(proceed: Proceed[Any], store: object, /, model: object, tokens: list[int]) -> object:
    entry = Entry(_job_of(store), model, tokens)

    def search_upstream(key: list[int]) -> None:
        entry.cache, rest = proceed(tokens=key)
        entry.held = len(key) - len(rest)

    if entry.job is None or not entry.job.cold:
        search: Search = search_upstream
        for search_step in reversed(searching.steps):
            search = partial(search_step, entry, search)
        search(tokens)
        for step in resuming.steps:
            step(entry)
    for step in found.steps:
        step(entry)
    return entry.cache, tokens[entry.held :]


def _insert(
    proceed: Proceed[None], store: object, /, model: object, tokens: list[int], prompt_cache: Cache
) -> None:
    entry = Entry(_job_of(store), model, tokens, prompt_cache)
    for may_go_on in (*checking.steps, *storing.steps):
        if not may_go_on(entry):
            return
    proceed(tokens=entry.tokens, prompt_cache=entry.cache)
    for step in stored.steps:
        step(entry)


_FETCH = [store.wrap("fetch_nearest_cache", _fetch) for store in (_ONE_STAGE_STORE, _STAGED_STORE)]
# Each step calls the next one's search of the store, and may mend what that finds.
searching: Stage[Callable[[Entry, Search, list[int]], None]] = Stage(*_FETCH)
# Each step may replace what was found with a longer prefix from elsewhere, such as the disk.
resuming: Stage[Callable[[Entry], None]] = Stage(*_FETCH)
# The entry is final. Unlike the two above, this stage also runs for a cold job.
found: Stage[Callable[[Entry], None]] = Stage(*_FETCH)

_INSERT = [store.wrap("insert_cache", _insert) for store in (_ONE_STAGE_STORE, _STAGED_STORE)]
# Each step may mend the entry, and returns whether it is fit to be kept anywhere.
checking: Stage[Callable[[Entry], bool]] = Stage(*_INSERT)
# Each step gets an entry that is fit, and returns whether it may go into the store.
storing: Stage[Callable[[Entry], bool]] = Stage(*_INSERT)
stored: Stage[Callable[[Entry], None]] = Stage(*_INSERT)

# The seams that `remove_entry` needs, and those that `keys_in` and `evict` need.
REMOVAL = _STAGED_STORE.seams("_trie _lru _n_bytes _n_bytes_by_type")
EVICTION = (*_ONE_STAGE_STORE.seams("_delete _lru"), *REMOVAL)


def byte_limit(job: Job) -> int | None:
    """Return the value of --prompt-cache-bytes, if it is set."""
    return getattr(job.provider.cli_args, "prompt_cache_bytes", None)


def checkpoints_in(job: Job) -> CheckpointStore:
    """Return the checkpoints that go with the store of the job's server."""
    state = store_state(job.server.prompt_cache)
    if state.checkpoints is None:
        state.checkpoints = new_store(byte_limit(job))
    return state.checkpoints


def remove_entry(store: Store, model: object, tokens: list[int]) -> None:
    """Drop an entry if the store has it, on a release with stages."""
    if store._trie.search(model, tokens).exact is not None:
        entry = store._trie.pop(model, tokens)
        store._lru.remove(model, tokens)
        store._n_bytes -= entry.nbytes
        store._n_bytes_by_type[entry.cache_type] -= entry.nbytes


def keys_in(store: Any) -> list[tuple[object, list[int]]]:
    """Return the model and the very list of tokens under which each entry was stored."""
    return [key for queue in _queues_in(store._lru) for key in queue]


def longest_prefix_in(store: Any, model: object, prompt: bytes) -> int:
    """Return the length of the longest entry with which a packed prompt begins, or 0."""
    keys = (tokens for owner, tokens in keys_in(store) if owner == model)
    return max((len(tokens) for tokens in keys if prompt.startswith(pack(tokens))), default=0)


def _queues_in(order: Any) -> list[Any]:
    """Return the store's queues of keys: one in the oldest release, later one for each type."""
    if isinstance(order, deque):
        return [order]
    queues: list[Any] = []
    for attribute in vars(order).values():
        candidates = attribute.values() if isinstance(attribute, dict) else [attribute]
        queues += [each for each in candidates if isinstance(each, deque)]
    return queues


def evict(store: Any, model: object, tokens: list[int]) -> None:
    """Drop an entry that the store has, on any release."""
    if hasattr(store, "_trie"):
        remove_entry(store, model, tokens)
        return
    if isinstance(store._lru, deque):
        store._lru.remove((model, tokens))
    else:
        store._lru.remove(model, tokens)
    store._delete(model, tokens)


def empty_store(store: Any) -> None:
    """Drop all entries and checkpoints, and the states that are yet to be written to disk."""
    DISK.write_queue.clear()
    checkpoints = store_state(store).checkpoints
    if checkpoints is not None:
        checkpoints.clear()
    if hasattr(store, "trim_to"):
        store.trim_to(n_sequences=0)
    else:
        type(store).__init__(store, store.max_size)
