"""After a task, a template drops the model's reasoning, and the user waits as it is read again.

Reads the conversation as it will be with the next message, while the server is idle.
"""

import time

from fixserve import ModuleFix, Proceed
from fixserve_patches.gateway.catalog import READ_AHEAD_LAYERS
from fixserve_patches.mlx.adapter.core import Cache
from fixserve_patches.mlx_lm.adapter import cache_parts, history, server, store, types
from fixserve_patches.mlx_lm.adapter.feeding import feed
from fixserve_patches.mlx_lm.adapter.state import server_state
from fixserve_patches.mlx_lm.adapter.upstream import DEFAULT_PREFILL_STEP, new_cache
from fixserve_patches.mlx_lm.fixes.memory_budget.budget import budget_of
from fixserve_patches.shared.checkpoints.tokens import common_length, pack
from fixserve_patches.shared.messages_extras import CountedError
from fixserve_patches.shared.own_caches import is_same_conversation
from fixserve_patches.shared.pacing import Pace
from fixserve_patches.shared.read_ahead import (
    SMALLEST_STEP,
    STEP_SECONDS,
    WORTH_READING,
    up_to_the_next_message,
)
from fixserve_patches.shared.recent_prompts import note_read_ahead

FIX = ModuleFix(__name__, layers=READ_AHEAD_LAYERS, seams=store.EVICTION)

_Key = tuple[object, list[int]]


@FIX.around(server.handling)
def _count_requests(proceed: Proceed[None], handler: types.Handler, /) -> None:
    handlers = server_state(handler.response_generator).handlers
    handlers.add(handler)
    try:
        proceed()
    finally:
        handlers.discard(handler)


def _is_wanted_elsewhere(job: server.Job) -> bool:
    return len(server_state(job.server).handlers) > 1


@FIX.at(server.tokenized)
def _read_and_end(job: server.Job) -> None:
    """Read a request that asks for no more than that, and end it before it gets a reply."""
    if not job.submission.reads_ahead:
        return
    # Ranks would have to agree on each step, and a cold job may store nothing.
    if not (job.provider.is_distributed or job.cold or _is_wanted_elsewhere(job)):
        _read(job, up_to_the_next_message(job.prompt, job.tokenizer.decode))
    raise CountedError(len(job.prompt))


def _read(job: server.Job, tokens: list[int]) -> None:
    prompt_cache = job.server.prompt_cache
    shared, outdated = _nearest_entries(job, tokens)
    if not outdated or len(tokens) - shared < WORTH_READING or not _has_room(job, tokens):
        return
    cache, rest = prompt_cache.fetch_nearest_cache(job.provider.model_key, tokens)
    cache = cache or new_cache(job.provider.model, job.provider.draft_model)
    # The point at which a cache is quantised depends on the steps of the request that reaches it.
    if getattr(job.provider.cli_args, "kv_bits", None) and not cache_parts.is_quantised(cache):
        return
    count = _read_while_idle(job, rest, cache)
    if not count:
        return
    held = tokens[: len(tokens) - len(rest) + count]
    history.remember_tokens(cache, held)
    for key in _to_give_up(job, outdated):
        store.evict(prompt_cache, *key)
    prompt_cache.insert_cache(job.provider.model_key, held, cache)
    note_read_ahead(pack(held), count)
    FIX.record("repaired", f"read {count} tokens of the next turn")


def _read_while_idle(job: server.Job, tokens: list[int], cache: Cache) -> int:
    """Read tokens until a request arrives, and return how many that were."""
    largest = getattr(job.provider.cli_args, "prefill_step_size", DEFAULT_PREFILL_STEP)
    if budget := budget_of(job):
        largest = budget.step_size(largest)
    pace = Pace(STEP_SECONDS, SMALLEST_STEP)
    done = 0
    while done < len(tokens) and not _is_wanted_elsewhere(job):
        step = tokens[done : done + min(pace.step, largest)]
        began = time.monotonic()
        feed(job.provider, step, cache)
        pace.note(len(step), time.monotonic() - began)
        done += len(step)
    return done


def _nearest_entries(job: server.Job, tokens: list[int]) -> tuple[int, list[_Key]]:
    """Return the most that the store shares with the next turn, and the entries that part there.

    Those are the turns of the task that has just ended, the shortest first.
    """
    packed = pack(tokens)
    keys = store.keys_in(job.server.prompt_cache)
    keys = sorted((key for key in keys if key[0] == job.provider.model_key), key=_length_of)
    lengths = [common_length(pack(key[1]), packed) for key in keys]
    most = max(lengths, default=0)
    pairs = zip(keys, lengths, strict=True)
    return most, [key for key, shared in pairs if shared == most < _length_of(key)]


def _length_of(key: _Key) -> int:
    return len(key[1])


def _has_room(job: server.Job, tokens: list[int]) -> bool:
    """Return whether the memory budget would take nothing from another conversation."""
    budget = budget_of(job)
    if budget is None or budget.caches.nbytes <= budget.room_for_caches().budget:
        return True
    packed = pack(tokens)
    return all(is_same_conversation(held, packed) for held in budget.caches.tokens)


def _to_give_up(job: server.Job, outdated: list[_Key]) -> list[_Key]:
    """Return the conversation's own entries that make way, so that the store drops no other's."""
    keys = store.keys_in(job.server.prompt_cache)
    left = [key for key in outdated if key in keys]
    if store.byte_limit(job) is not None:
        return left
    return left[:1] if len(keys) >= job.server.prompt_cache.max_size else []
