"""Requests and caches take memory without limit, which on a Mac can end in a kernel panic.

Keeps weights, requests and caches within one budget: caches go to disk, prefill steps shrink, and
requests wait. One that can never fit gets 400. --prompt-cache-bytes holds on every path.
"""

import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange, set_note
from fixserve.errors import ClientLeftError, NoRoomYetError
from fixserve_patches.mlx.adapter.core import BatchStep, generated_in
from fixserve_patches.mlx.cache_arrays import arrays_in
from fixserve_patches.mlx.memory_costs import admission_for
from fixserve_patches.mlx_lm.adapter import (
    cache_parts,
    generation,
    rows,
    server,
    store,
    types,
    upstream,
)
from fixserve_patches.mlx_lm.adapter.state import model_state, submission_of
from fixserve_patches.mlx_lm.fixes.memory_budget.budget import Budget, budget_of
from fixserve_patches.mlx_lm.fixes.memory_budget.caches import Caches
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.memory.footprint import Bounds

FIX = ModuleFix(
    __name__,
    links=(upstream.issue(883), upstream.issue(1118)),
    requires=("mlx-lm.graceful-decode",),
    seams=store.EVICTION,
    wraps=[server.with_job],
)

_Tokens = Generator[object, None, None]
_SECONDS_BETWEEN_CHECKS = 0.02
_NOT_FOR_RANKS = "Off, as the ranks of a model would have to agree on each step."


@FIX.after(server.loading)
def _measure_new_model(result: object, provider: types.ModelProvider, /) -> None:
    state = model_state(provider.model)
    if state.has_measured_memory:
        return
    if provider.is_distributed:
        set_note(FIX.id, _NOT_FOR_RANKS)
    else:
        models = server.models_in(provider)
        bits = getattr(provider.cli_args, "kv_bits", None)
        state.admission = admission_for(FIX.id, models, models, upstream.new_cache, bits)
    state.has_measured_memory = True


@FIX.around(server.submitting)
def _wait_for_room(
    proceed: Proceed[object],
    owner: types.ResponseGenerator,
    /,
    generation_args: types.GenerationArguments,
) -> object:
    """Keep a request that has no room yet in its handler's thread, and then submit it again."""
    exchange = current_exchange()
    if exchange is None or owner.model_provider.is_distributed:
        return proceed()
    submission_of(generation_args).exchange = exchange
    while True:
        try:
            return proceed()
        except NoRoomYetError as error:
            while not error.may_go_on():
                if exchange.has_left():
                    raise ClientLeftError from None
                time.sleep(_SECONDS_BETWEEN_CHECKS)


@FIX.at(server.tokenized)
def _admit(job: server.Job) -> None:
    """Let a request in with the longest reply that fits, or raise if it has to wait."""
    exchange = job.submission.exchange
    admission = job.model_state.admission
    if exchange and admission:
        wanted = job.arguments.max_tokens
        job.arguments.max_tokens = admission.enter(exchange, len(job.prompt), wanted)


@FIX.at(store.searching)
def _make_room_to_resume(entry: store.Entry, search: store.Search, tokens: list[int]) -> None:
    """Make room for a state that may come from a checkpoint or from the disk."""
    search(tokens)
    budget = budget_of(entry.job)
    if budget is None:
        return
    budget.caches.note_use(entry.model, pack(tokens))
    budget.ticket().cached = entry.held
    room = budget.admission.room_for_caches(step=1)
    budget.make_room(Bounds(room.budget, sys.maxsize))


@FIX.at(store.found)
def _make_room_for_prefill(entry: store.Entry) -> None:
    budget = budget_of(entry.job)
    if budget is None:
        return
    prompt = pack(entry.tokens)
    recording = budget.job.recording
    ticket = budget.ticket()
    ticket.packed_prompt = prompt
    ticket.cached = entry.held
    ticket.copies_prompt = bool(recording and recording.stops)
    ticket.is_decoding = False
    room = budget.room_for_caches()
    if budget.caches.is_continued_by(prompt):
        # The request has its own copy, so the stored one is not worth going over the budget.
        room = Bounds(room.budget, room.budget)
    budget.make_room(room)


@FIX.at(store.storing)
def _has_room(entry: store.Entry) -> bool:
    """Measure an entry, and return whether it fits into the store."""
    job = entry.job
    if job is None or entry.cache is None or job.provider.is_distributed:
        return True
    entry.nbytes = sum(array.nbytes for array in arrays_in(entry.cache))
    byte_limit = store.byte_limit(job)
    if byte_limit is not None and entry.nbytes > byte_limit:
        return False
    budget = budget_of(job)
    if budget is None:
        return True
    # The server's loop would hold on to its list until another request gets this far.
    given = entry.cache
    entry.cache = list(given)
    given.clear()
    if budget.end_request(pack(entry.tokens)):
        return True
    room = budget.room_for_caches()
    # A cache that can be trimmed needs no copy from before the reply.
    is_needed = cache_parts.needs_checkpoints(entry.cache)
    return entry.nbytes <= (room.limit if is_needed else room.budget)


@FIX.at(store.stored)
def _make_room_for_entry(entry: store.Entry) -> None:
    job = entry.job
    if job is None or job.provider.is_distributed:
        return
    caches = Caches(job)
    caches.note_stored(entry.model, entry.tokens, entry.nbytes)
    caches.keep_to_byte_limit()
    if budget := budget_of(job):
        budget.make_room()


@FIX.at(rows.entering)
def _limit_step(row: rows.Row) -> None:
    if budget := budget_of(server.current_job()):
        row.generator.prefill_step_size = budget.step_size(row.generator.prefill_step_size)


@FIX.around(generation.advancing)
def _watch_batch(proceed: Proceed[BatchStep], generator: types.BatchGenerator, /) -> object:
    """Limit the prefill step of a batch, and make room as its replies grow."""
    budget = budget_of(server.current_job())
    if budget is None:
        return proceed()
    if any(ticket.unread for ticket in budget.admission.running):
        generator.prefill_step_size = budget.step_size(generator.prefill_step_size)
    step = proceed()
    if budget.admission.has_changed(len(generated_in(step))):
        budget.make_room()
    return step


@FIX.around(*generation.ALONE)
def _watch_sequence(proceed: Proceed[_Tokens], /, **options: Any) -> Iterator[object]:
    """Limit the prefill step of the single path, and make room as its reply grows."""
    budget = budget_of(server.current_job())
    if budget is None:
        return proceed()
    # A ticket claims no room for spare rows. A batch leaves them behind by itself.
    cache_parts.drop_spare_rows(options.get("prompt_cache") or [])
    usual = options.get("prefill_step_size", budget.usual_step)
    step = budget.step_size(usual)
    tokens = proceed(prefill_step_size=step) if step < usual else proceed()
    return _making_room(budget, tokens)


def _making_room(budget: Budget, tokens: _Tokens) -> Iterator[object]:
    with closing(tokens):
        for token in tokens:
            if budget.admission.has_changed(1):
                budget.make_room()
            yield token
