"""Requests and caches take memory without limit, which on a Mac can end in a kernel panic.

Keeps weights, requests and the prompt cache within one budget: caches go to disk, prefill steps
shrink, and requests wait. One that can never fit gets 400.
"""

from dataclasses import dataclass
from typing import Any

from fixserve import ModuleFix, Proceed, Scoped, attached, current_exchange, set_note
from fixserve_patches.features.disk.backlog import BACKLOG
from fixserve_patches.features.memory.admission import Admission
from fixserve_patches.features.mlx.adapter.core import BatchStep, generated_in
from fixserve_patches.features.mlx.memory_costs import admission_for
from fixserve_patches.mlx_vlm.adapter import generation, prefix_cache, server, types, upstream

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    serving=True,
    requires=("mlx-vlm.graceful-decode",),
    seams=(*server.LOADED, *prefix_cache.MANAGER),
)

_DEFAULT_PREFILL_STEP = 2048


@dataclass
class _Budget:
    admission: Admission
    manager: Any
    usual_step: int

    def make_room(self) -> None:
        room = self.admission.room_for_caches(self.usual_step)
        held = self.manager.resident_bytes() if self.manager else 0
        if held + BACKLOG.nbytes > room:
            BACKLOG.write()
        if self.manager:
            prefix_cache.trim(self.manager, room)
        self.admission.report(min(held, room))


_submitted = Scoped[tuple[_Budget, types.GenerationArguments]]()


def _budget_of(holder: object) -> _Budget | None:
    return getattr(holder, "fixserve_budget", None)


@FIX.at(server.loading)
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
        budget = _Budget(admission, owner.apc_manager, step)
        for holder in (each for each in (owner, text, owner.apc_manager) if each is not None):
            vars(holder)["fixserve_budget"] = budget


@FIX.at(server.submitting)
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


@FIX.at(server.checking_size)
def _admit(result: None, /, prompt_tokens: int, max_tokens: int) -> None:
    if (submitted := _submitted.get()) and (exchange := current_exchange()):
        budget, arguments = submitted
        with server.noting_errors(exchange):
            arguments.max_tokens = budget.admission.enter(exchange, prompt_tokens, max_tokens)


@FIX.at(server.receiving)
def _before_arrivals(result: tuple[list[object], bool], owner: object, /) -> None:
    if result[0] and (budget := _budget_of(owner)):
        budget.make_room()


@FIX.at(prefix_cache.storing_state, prefix_cache.storing_blocks)
def _store(proceed: Proceed[object], manager: object, /) -> object:
    if (budget := _budget_of(manager)) is None:
        return proceed()
    with prefix_cache.limited(manager, budget.admission.room_for_caches(budget.usual_step)):
        stored = proceed()
    budget.make_room()
    return stored


@FIX.at(generation.inserting)
def _limit_step(generator: types.BatchGenerator, /) -> None:
    if (budget := _budget_of(generator.model)) and generator.prefill_step_size:
        usual = attached(generator, "usual_step", lambda: generator.prefill_step_size or 0)
        generator.prefill_step_size = budget.admission.step_size(usual)


@FIX.at(*generation.HANDING_OUT)
def _after_a_step(result: BatchStep, generator: types.BatchGenerator, /) -> None:
    budget = _budget_of(generator.model)
    if budget and budget.admission.has_grown(len(generated_in(result))):
        budget.make_room()
