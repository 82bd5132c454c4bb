"""Requests and caches take memory without limit, which on a Mac can end in a kernel panic.

Keeps weights, requests and the prompt cache within one budget: caches go to disk, prefill steps
shrink, and requests wait. One that can never fit gets 400.
"""

import sys
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from fixserve import ModuleFix, Proceed, Scoped, attached, current_exchange, set_note
from fixserve_patches.mlx.adapter.core import BatchStep, generated_in
from fixserve_patches.mlx.memory_costs import admission_for
from fixserve_patches.mlx_vlm.adapter import generation, prefix_cache, server, types, upstream
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.memory.admission import Admission
from fixserve_patches.shared.memory.footprint import GROWTH, Bounds
from fixserve_patches.shared.memory.newest import RECENT, main_chat_among
from fixserve_patches.shared.memory.unwritten import free_unwritten

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    serving=True,
    requires=("mlx-vlm.graceful-decode",),
    seams=(*server.LOADED, *prefix_cache.MANAGER, prefix_cache.WHOLE_STATES),
)

_DEFAULT_PREFILL_STEP = 2048


@dataclass
class _Budget:
    """The budget of one loaded model. `manager` is the server's prompt cache, if that is on.

    If it `replaces_own_budget`, that cache goes by this one alone. `stored` has the lengths of
    its latest states, the last first.
    """

    admission: Admission
    manager: Any
    usual_step: int
    replaces_own_budget: bool
    stored: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT))

    @property
    def held(self) -> int:
        """The bytes that the server's prompt cache holds."""
        return int(self.manager.resident_bytes()) if self.manager else 0

    @property
    def newest(self) -> int:
        """The bytes of the main chat and of all since, because the server evicts the oldest."""
        lengths = [*self.stored]
        state = self.admission.footprint.costs.state
        return sum(state(length + GROWTH) for length in lengths[: main_chat_among(lengths) + 1])

    def step_size(self, usual: int) -> int:
        """Returns the largest prefill step that has room."""
        return self.admission.step_size(usual, newest=min(self.newest, self.held))

    def room_within(self, room: Bounds) -> int:
        """Returns what the cache may hold. Only its newest state may go beyond the budget."""
        return min(max(room.budget, self.newest), room.limit)

    def make_room(self, starting: Collection[bytes] = ()) -> None:
        """Evicts what the running requests leave no room for. Some may be `starting` now."""
        room = self.admission.room_for_caches(self.step_size(self.usual_step))
        if self.manager:
            prefix_cache.trim(self.manager, self.room_within(room))
        self.free_backlog(room, starting)
        self.admission.report(self.held)

    def free_backlog(self, room: Bounds, starting: Collection[bytes] = ()) -> None:
        """Leaves the states that wait for the disk only what the server's cache does not take."""
        free_unwritten(max(room.budget - self.held, 0), (), starting)


_submitted = Scoped[tuple[_Budget, types.GenerationArguments]]()


def _budget_of(holder: object) -> _Budget | None:
    return getattr(holder, "fixserve_budget", None)


def context_that_fits(context: int) -> int:
    """Returns how much of the loaded model's `context` clients should fill."""
    budget = _budget_of(upstream.loaded_generator())
    return budget.admission.footprint.context_to_advertise(context) if budget else context


@FIX.after(server.loading)
def _measure(result: object, owner: types.ResponseGenerator, /) -> None:
    if upstream.has_ranks():
        set_note(FIX.id, "Off, as the ranks of a model would have to agree on each step.")
        return
    loaded = [model for model in (owner.model, owner.draft_model) if model is not None]
    text, bits = getattr(owner.model, "language_model", None), getattr(owner, "kv_bits", None)
    with upstream.state_kept(owner.model if text is None else text):
        admission = admission_for(FIX.id, loaded, [text], upstream.new_cache, bits)
    if admission:
        step = getattr(owner, "prefill_step_size", 0) or _DEFAULT_PREFILL_STEP
        budget = _Budget(admission, owner.apc_manager, step, not prefix_cache.has_own_budget())
        if budget.replaces_own_budget:
            prefix_cache.set_limit(owner.apc_manager, admission.footprint.room.limit)
        for holder in (each for each in (owner, text, owner.apc_manager) if each is not None):
            vars(holder)["fixserve_budget"] = budget


@FIX.around(server.submitting)
def _submit(
    proceed: Proceed[object],
    owner: types.ResponseGenerator,
    /,
    args: types.GenerationArguments | None = None,
) -> object:
    owner.wait_until_ready()
    if args is None or (budget := _budget_of(owner)) is None:
        return proceed()
    with _submitted.set((budget, args)):
        return proceed()


@FIX.after(server.checking_size)
def _admit(result: None, /, prompt_tokens: int, max_tokens: int) -> None:
    if (submitted := _submitted.get()) and (exchange := current_exchange()):
        budget, arguments = submitted
        with server.noting_errors(exchange):
            arguments.max_tokens = budget.admission.enter(exchange, prompt_tokens, max_tokens)


@FIX.around(prefix_cache.measuring_headroom, versions=">=0.8.6")
def _leave_it_to_the_budget(proceed: Proceed[int], manager: object, /) -> int:
    """The cache's own rule would refuse requests that the server runs with its cache off."""
    budget = _budget_of(manager)
    return sys.maxsize if budget and budget.replaces_own_budget else proceed()


@FIX.around(prefix_cache.looking_up)
def _look_up(proceed: Proceed[Any], /, manager: object, ids_list: list[int]) -> object:
    """Room is made only now, so that the state that the prompt starts from is not evicted."""
    if (budget := _budget_of(manager)) is None:
        return proceed()
    starting = [
        ticket
        for ticket in budget.admission.running
        if ticket.prompt == len(ids_list) and not ticket.is_decoding
    ]
    for ticket in starting:
        # A whole state is copied as it is restored, and again as it is stored.
        ticket.copies_prompt = prefix_cache.holds_whole_states(manager)
    prompt = pack(ids_list)
    room = budget.admission.room_for_caches(1)
    budget.free_backlog(room, starting=[prompt])
    with prefix_cache.limited(manager, budget.room_within(room)):
        hit = proceed()
    for ticket in starting:
        ticket.cached = hit["prefix_len"] if hit else 0
        ticket.copies_prompt = ticket.copies_prompt and bool(hit)
    budget.make_room(starting=[prompt])
    return hit


@FIX.around(prefix_cache.storing_state)
def _store_state(proceed: Proceed[object], manager: object, /, token_ids: list[int]) -> object:
    return _store(proceed, manager, len(token_ids), already_held=0)


@FIX.around(prefix_cache.storing_blocks)
def _store_blocks(
    proceed: Proceed[object], manager: object, /, token_ids: list[int], skip_first_n_tokens: int = 0
) -> object:
    return _store(proceed, manager, len(token_ids), already_held=skip_first_n_tokens)


def _store(proceed: Proceed[object], manager: object, tokens: int, already_held: int) -> object:
    """The server stores a prompt between passes, so no workspace is in use."""
    if (budget := _budget_of(manager)) is None:
        return proceed()
    costs = budget.admission.footprint.costs
    budget.stored.appendleft(tokens)
    # The cache makes room for the whole state, even for the blocks that it has.
    counted_twice = costs.state(already_held) if already_held else 0
    left = budget.admission.room_for_caches(1, with_copies=False)
    with prefix_cache.limited(manager, budget.room_within(left) + counted_twice):
        stored = proceed()
    # The next pass would copy the running cache, if the disk's backlog still shared it.
    budget.free_backlog(left)
    return stored


@FIX.before(generation.inserting)
def _limit_step(generator: types.BatchGenerator, /) -> None:
    if (budget := _budget_of(generator.model)) and generator.prefill_step_size:
        usual = attached(generator, "usual_step", lambda: generator.prefill_step_size or 0)
        generator.prefill_step_size = budget.step_size(usual)


@FIX.after(*generation.HANDING_OUT)
def _after_a_step(result: BatchStep, generator: types.BatchGenerator, /) -> None:
    budget = _budget_of(generator.model)
    if budget and budget.admission.has_changed(len(generated_in(result))):
        budget.make_room()
