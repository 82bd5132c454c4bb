"""Requests and caches take memory without limit, which on a Mac can end in a kernel panic.

Keeps weights, requests and the prompt cache within one budget: caches go to disk, prefill steps
shrink, and requests wait. One that can never fit gets 400.
"""

import sys
from typing import Any

from fixserve import ModuleFix, Proceed, Scoped, current_exchange, set_note
from fixserve_patches.mlx.adapter.core import BatchStep, generated_in
from fixserve_patches.mlx.memory_costs import admission_for
from fixserve_patches.mlx_vlm.adapter import generation, prefix_cache, server, types, upstream
from fixserve_patches.mlx_vlm.budget import ModelBudget
from fixserve_patches.mlx_vlm.state import batch_state, model_state, share_model_state
from fixserve_patches.shared.checkpoints.tokens import pack

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    serving=True,
    requires=("mlx-vlm.graceful-decode",),
    seams=(*server.LOADED, *prefix_cache.MANAGER, *prefix_cache.WHOLE_STATES),
)

_DEFAULT_PREFILL_STEP = 2048
# The request that is being submitted, which the server's check of its size is not passed.
_submitted = Scoped[tuple[ModelBudget, types.GenerationArguments]]()


@FIX.after(server.loading)
def _measure_model(result: object, owner: types.ResponseGenerator, /) -> None:
    """Give a model that has just been loaded its budget."""
    if upstream.has_ranks():
        set_note(FIX.id, "Off, as the ranks of a model would have to agree on each step.")
        return
    loaded = [model for model in (owner.model, owner.draft_model) if model is not None]
    language_model = getattr(owner.model, "language_model", None)
    kv_bits = getattr(owner, "kv_bits", None)
    with upstream.state_kept(owner.model if language_model is None else language_model):
        admission = admission_for(FIX.id, loaded, [language_model], upstream.new_cache, kv_bits)
    if not admission:
        return
    budget = ModelBudget(
        admission,
        owner.apc_manager,
        usual_step=getattr(owner, "prefill_step_size", 0) or _DEFAULT_PREFILL_STEP,
        replaces_own_budget=not prefix_cache.has_own_budget(),
    )
    if budget.replaces_own_budget:
        prefix_cache.set_limit(owner.apc_manager, admission.footprint.room.limit)
    share_model_state(owner).budget = budget


@FIX.around(server.submitting)
def _note_arguments(
    proceed: Proceed[object],
    owner: types.ResponseGenerator,
    /,
    args: types.GenerationArguments | None = None,
) -> object:
    owner.wait_until_ready()
    budget = model_state(owner).budget
    if args is None or budget is None:
        return proceed()
    with _submitted.set((budget, args)):
        return proceed()


@FIX.after(server.checking_size)
def _admit(result: None, /, prompt_tokens: int, max_tokens: int) -> None:
    """Hold a request until it has room, or refuse one that can never fit."""
    submitted = _submitted.get()
    exchange = current_exchange()
    if submitted and exchange:
        budget, arguments = submitted
        with server.noting_errors(exchange):
            arguments.max_tokens = budget.admission.enter(exchange, prompt_tokens, max_tokens)


@FIX.around(prefix_cache.measuring_headroom, versions=">=0.8.6")
def _leave_it_to_the_budget(proceed: Proceed[int], manager: object, /) -> int:
    """Turn off the cache's own rule, which refuses requests that run well with the cache off."""
    budget = model_state(manager).budget
    return sys.maxsize if budget and budget.replaces_own_budget else proceed()


@FIX.around(prefix_cache.looking_up)
def _look_up(proceed: Proceed[Any], /, manager: object, ids_list: list[int]) -> object:
    """Make room for a prompt after its lookup, so that the state that it starts from is kept."""
    budget = model_state(manager).budget
    if budget is None:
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
    budget.trim_write_queue(room, starting=[prompt])
    with prefix_cache.limited(manager, budget.cache_limit(room)):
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
    """Let the server store a prompt within the room that the running requests leave."""
    budget = model_state(manager).budget
    if budget is None:
        return proceed()
    budget.stored_lengths.appendleft(tokens)
    limit = budget.cache_limit(budget.room_while_storing())
    if already_held:
        # The cache makes room for the whole state, even for the blocks that it has.
        limit += budget.admission.footprint.costs.state(already_held)
    with prefix_cache.limited(manager, limit):
        return proceed()


@FIX.before(generation.inserting)
def _limit_prefill_step(generator: types.BatchGenerator, /) -> None:
    budget = model_state(generator.model).budget
    if budget is None or not generator.prefill_step_size:
        return
    state = batch_state(generator)
    if state.usual_prefill_step is None:
        state.usual_prefill_step = generator.prefill_step_size
    generator.prefill_step_size = budget.step_size(state.usual_prefill_step)


@FIX.after(*generation.HANDING_OUT)
def _make_room_for_replies(result: BatchStep, generator: types.BatchGenerator, /) -> None:
    budget = model_state(generator.model).budget
    if budget and budget.admission.has_changed(len(generated_in(result))):
        budget.make_room()
