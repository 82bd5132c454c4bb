"""Requests and caches take memory without limit, which on a Mac can end in a kernel panic.

Keeps weights, requests and caches within one budget: caches go to disk, prefill steps shrink, and
requests wait. One that can never fit gets 400. --prompt-cache-bytes holds on every path.
"""

import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from fixserve import ModuleFix, Proceed, attached, current_exchange, set_note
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
from fixserve_patches.mlx_lm.fixes.memory_budget.caches import Caches
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.memory.admission import Admission, Ticket
from fixserve_patches.shared.memory.footprint import Bounds
from fixserve_patches.shared.memory.unwritten import free_unwritten

_REPORTS = (upstream.issue(883), upstream.issue(1118))
FIX = ModuleFix(
    __name__,
    links=_REPORTS,
    requires=("mlx-lm.graceful-decode",),
    seams=store.EVICTION,
    wraps=[server.with_job],
)

_Tokens = Generator[object, None, None]
_DEFAULT_PREFILL_STEP = 2048
_GLANCE_SECONDS = 0.02
_NOT_FOR_RANKS = "Off, as the ranks of a model would have to agree on each step."


@dataclass
class _Budget:
    """The budget of one loaded model. `prompts` has the tokens of each running request."""

    admission: Admission
    prompts: dict[Ticket, bytes] = field(default_factory=dict)

    def running_prompts(self) -> dict[Ticket, bytes]:
        """Returns `prompts`, without the requests that have ended."""
        running = self.admission.running
        self.prompts = {
            ticket: self.prompts[ticket] for ticket in running if ticket in self.prompts
        }
        return self.prompts


@FIX.after(server.loading)
def _measure(result: object, provider: types.ModelProvider, /) -> None:
    def make() -> _Budget | None:
        if provider.is_distributed:
            set_note(FIX.id, _NOT_FOR_RANKS)
            return None
        models = [model for model in (provider.model, provider.draft_model) if model is not None]
        bits = getattr(provider.cli_args, "kv_bits", None)
        admission = admission_for(FIX.id, models, models, upstream.new_cache, bits)
        return _Budget(admission) if admission else None

    attached(provider.model, "budget", make)


def context_that_fits(provider: types.ModelProvider, context: int) -> int:
    """Returns how much of the loaded model's `context` clients should fill."""
    budget: _Budget | None = getattr(provider.model, "fixserve_budget", None)
    return budget.admission.footprint.context_to_advertise(context) if budget else context


def _budget_of(job: server.Job | None) -> _Budget | None:
    return getattr(job.provider.model, "fixserve_budget", None) if job else None


def _caches_of(job: server.Job) -> Caches:
    own = job.server.prompt_cache
    return attached(
        own, "caches", lambda: Caches(own, store.checkpoints_in(job), store.byte_limit(job))
    )


def _ticket_of(job: server.Job, budget: _Budget) -> Ticket:
    """A request that came from no client has a ticket that never runs."""
    exchange = getattr(job.arguments, "fixserve_exchange", None)
    return budget.admission.ticket_of(exchange) if exchange else Ticket()


def _usual_step(job: server.Job) -> int:
    return getattr(job.provider.cli_args, "prefill_step_size", _DEFAULT_PREFILL_STEP)


@FIX.around(server.submitting)
def _wait_for_room(
    proceed: Proceed[object],
    owner: types.ResponseGenerator,
    /,
    generation_args: types.GenerationArguments,
) -> object:
    if (exchange := current_exchange()) is None or owner.model_provider.is_distributed:
        return proceed()
    attached(generation_args, "exchange", lambda: exchange)
    while True:
        try:
            return proceed()
        except NoRoomYetError as error:
            while not error.may_go_on():
                if exchange.has_left():
                    raise ClientLeftError from None
                time.sleep(_GLANCE_SECONDS)


@FIX.at(server.tokenized)
def _admit(job: server.Job) -> None:
    exchange = getattr(job.arguments, "fixserve_exchange", None)
    if exchange and (budget := _budget_of(job)):
        job.arguments.max_tokens = budget.admission.enter(
            exchange, len(job.prompt), job.arguments.max_tokens
        )


def _step_size(job: server.Job, budget: _Budget, usual: int) -> int:
    return budget.admission.step_size(usual, newest=_caches_of(job).newest_nbytes)


def _room(job: server.Job, budget: _Budget) -> Bounds:
    return budget.admission.room_for_caches(_step_size(job, budget, _usual_step(job)))


def _make_room(job: server.Job, budget: _Budget, room: Bounds) -> None:
    caches = _caches_of(job)
    caches.shrink_to(room, budget.admission.coming_copies())
    held = caches.nbytes
    free_unwritten(max(room.budget - held, 0), caches.tokens, budget.running_prompts().values())
    budget.admission.report(held)


@FIX.at(store.searching)
def _search(entry: store.Entry, search: store.Search, tokens: list[int]) -> None:
    """Makes room for a state that may come from a checkpoint or from the disk."""
    search(tokens)
    if (job := entry.job) and (budget := _budget_of(job)):
        _caches_of(job).note_use(entry.model, pack(tokens))
        _ticket_of(job, budget).cached = entry.held
        room = budget.admission.room_for_caches(step=1)
        _make_room(job, budget, Bounds(room.budget, sys.maxsize))


@FIX.at(store.found)
def _start(entry: store.Entry) -> None:
    if (job := entry.job) is None or (budget := _budget_of(job)) is None:
        return
    prompt = pack(entry.tokens)
    ticket = _ticket_of(job, budget)
    ticket.cached = entry.held
    ticket.copies_prompt = bool(job.recording and job.recording.stops)
    ticket.is_decoding = False
    budget.prompts[ticket] = prompt
    room = _room(job, budget)
    if _caches_of(job).is_continued_by(prompt):
        # The request has its own copy, so the stored one is not worth going over the budget.
        room = Bounds(room.budget, room.budget)
    _make_room(job, budget, room)


@FIX.at(store.storing)
def _may_store(entry: store.Entry) -> bool:
    if (job := entry.job) is None or entry.cache is None or job.provider.is_distributed:
        return True
    size = _size_of(entry)
    limit = store.byte_limit(job)
    if limit is not None and size > limit:
        return False
    if (budget := _budget_of(job)) is None:
        return True
    # The server's loop would hold on to its list until another request gets this far.
    given = entry.cache
    entry.cache = [*given]
    given.clear()
    if _end_request(budget, pack(entry.tokens)):
        return True
    room = _room(job, budget)
    # A cache that can be trimmed needs no copy from before the reply.
    return size <= (room.limit if cache_parts.needs_checkpoints(entry.cache) else room.budget)


def _size_of(entry: store.Entry) -> int:
    return sum(array.nbytes for array in arrays_in(entry.cache))


def _end_request(budget: _Budget, tokens: bytes) -> bool:
    """Returns whether these are a whole prompt and its reply. That request reserves no more."""
    for ticket, prompt in budget.running_prompts().items():
        if tokens.startswith(prompt):
            budget.admission.leave(ticket)
            return True
    return False


@FIX.at(store.stored)
def _note_entry(entry: store.Entry) -> None:
    if (job := entry.job) is None or job.provider.is_distributed:
        return
    caches = _caches_of(job)
    caches.note_stored(entry.model, entry.tokens, _size_of(entry))
    caches.keep_to_flag()
    if budget := _budget_of(job):
        _make_room(job, budget, _room(job, budget))


def _limit_step(generator: types.BatchGenerator) -> None:
    if (job := server.current_job()) and (budget := _budget_of(job)):
        generator.prefill_step_size = _step_size(job, budget, generator.prefill_step_size)


@FIX.at(rows.entering)
def _enter(row: rows.Row) -> None:
    _limit_step(row.generator)


@FIX.around(generation.advancing)
def _next(proceed: Proceed[BatchStep], generator: types.BatchGenerator, /) -> object:
    if (job := server.current_job()) is None or (budget := _budget_of(job)) is None:
        return proceed()
    if any(ticket.unread for ticket in budget.admission.running):
        _limit_step(generator)
    step = proceed()
    if budget.admission.has_changed(len(generated_in(step))):
        _make_room(job, budget, _room(job, budget))
    return step


@FIX.around(*generation.ALONE)
def _generate(proceed: Proceed[_Tokens], /, **options: Any) -> Iterator[object]:
    if (job := server.current_job()) is None or (budget := _budget_of(job)) is None:
        return proceed()
    usual = options.get("prefill_step_size", _usual_step(job))
    step = _step_size(job, budget, usual)
    tokens = proceed(prefill_step_size=step) if step < usual else proceed()
    return _watched(job, budget, tokens)


def _watched(job: server.Job, budget: _Budget, tokens: _Tokens) -> Iterator[object]:
    """Yields the tokens of the single path, and makes room as its reply grows."""
    with closing(tokens):
        for token in tokens:
            if budget.admission.has_changed(1):
                _make_room(job, budget, _room(job, budget))
            yield token
