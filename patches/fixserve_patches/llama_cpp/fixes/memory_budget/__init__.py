"""Checkpoints and the prompt cache take memory with no regard to the weights and the context.

Gives them only what those leave of the host's memory, or of Metal's working set. Under a budget
that is set, the context is made only as long as fits, and a longer prompt gets 400.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from fixserve import ModuleFix, Proceed, set_note, temporarily
from fixserve.errors import ContextFullError, readable_size
from fixserve.host.activation import current_settings
from fixserve.upstream import Scoped
from fixserve_patches.llama_cpp.adapter import devices, upstream
from fixserve_patches.llama_cpp.adapter.allocations import ALLOCATIONS, Allocations, LogReader
from fixserve_patches.llama_cpp.adapter.context_state import CONTEXT_STATE
from fixserve_patches.llama_cpp.adapter.upstream import Llama, native
from fixserve_patches.llama_cpp.fixes.memory_budget.costs import Costs, Shape
from fixserve_patches.llama_cpp.fixes.memory_budget.fitting import Fit, best_fit
from fixserve_patches.llama_cpp.fixes.memory_budget.sharing import MemoryBudget
from fixserve_patches.llama_cpp.state import loaded_model_of
from fixserve_patches.shared.checkpoints.tokens import common_length, pack
from fixserve_patches.shared.disk.identity import model_files
from fixserve_patches.shared.disk.process import DISK
from fixserve_patches.shared.memory.budget import budget_for, machine_memory

FIX = ModuleFix(
    __name__,
    serving=True,
    requires=("llama-cpp.graceful-decode",),
    seams=(
        *CONTEXT_STATE,
        *ALLOCATIONS,
        upstream.keeps_all_logits,
        upstream.model_of,
        upstream.limit_of,
    ),
)

_USUAL_REPLY = 512
# A prompt that drops more tokens than these from the context may bring its own from the disk.
_ANOTHER_CONVERSATION = 256


@dataclass
class _Load:
    """A model that is being loaded. `fit` is set once a budget has chosen its context."""

    llama: Llama
    log: LogReader
    projector: str | None
    has_flash_attention: bool
    has_context: bool = False
    fit: Fit | None = None
    is_context_cut: bool = False

    def costs(self, allocations: Allocations) -> Costs:
        """Return what the model takes with these buffers."""
        model = self.llama.model
        projector = [file for file in model_files(self.projector) if file.exists()]
        shape = Shape(
            tensor_bytes=native.llama_model_size(model),
            vocabulary=self.llama.n_vocab(),
            width=self.llama.n_embd(),
            heads=native.llama_model_n_head(model),
            head_width=upstream.head_width(self.llama),
            keeps_all_logits=upstream.keeps_all_logits(self.llama),
            has_flash_attention=self.has_flash_attention,
            projector_bytes=sum(file.stat().st_size for file in projector),
        )
        return Costs(shape, allocations, devices.gpus())

    @property
    def has_weights(self) -> bool:
        """Return whether weights were loaded, and not just the vocabulary."""
        return any(each.purpose == "model" for each in self.log.allocations.buffers)


_load = Scoped[_Load]()


@FIX.around(upstream.loading)
def _watch_the_load(
    proceed: Proceed[None],
    llama: Llama,
    /,
    chat_handler: object = None,
    flash_attn: bool = False,
) -> None:
    projector = getattr(chat_handler, "clip_model_path", None)
    load = _Load(llama, LogReader(), projector, flash_attn)
    with load.log, _load.set(load):
        proceed()
    DISK.write_queue.room = sys.maxsize
    if not load.has_weights:
        set_note(FIX.id, "Off, as llama.cpp did not say where it has put any weights.")
    elif upstream.context_of(llama).memory is not None:
        _start_budget(load)


@FIX.before(upstream.making_context)
def _fit_the_context(model: object, params: Any) -> None:
    """Under a budget that is set, change the parameters to those of a context that fits."""
    load = _load.get()
    if load is None or load.has_context:
        return
    load.has_context = True
    budget = current_settings().memory_bytes
    # An embedding is read in one pass, and `long-embeddings` finds room for that.
    if budget is None or params.embeddings or not load.has_weights:
        return

    def try_context(fit: Fit) -> Costs:
        trial = type(params).from_buffer_copy(params)
        trial.n_ctx = fit.tokens
        trial.n_ubatch = min(params.n_ubatch, fit.step)
        with load.log.trial() as allocations:
            upstream.make_and_free_context(model, trial)
        return load.costs(allocations)

    wanted = Fit(params.n_ctx, params.n_batch)
    # Some models must read all tokens of an image in one step.
    load.fit = best_fit(wanted, budget, try_context, may_cut_step=load.projector is None)
    load.is_context_cut = load.fit.tokens < wanted.tokens
    params.n_ctx = load.fit.tokens
    params.n_ubatch = min(params.n_ubatch, load.fit.step)


def _start_budget(load: _Load) -> None:
    """Give a model that has just been loaded its budget, if it is to have one."""
    llama = load.llama
    costs = load.costs(load.log.allocations)
    default = machine_memory()
    if costs.working_set and costs.weights + costs.context < costs.working_set:
        default = min(default, costs.working_set)
    budget = budget_for(FIX.id, costs.weights, default)
    if budget is None:
        return
    if load.fit:
        llama.n_batch = min(load.fit.step, llama.n_ctx())
    if load.fit and load.is_context_cut:
        upstream.set_limit(llama, load.fit.tokens)
        note = f"The context holds {load.fit.tokens} tokens, as no more fit. Raise memory_bytes."
        set_note(FIX.id, note)
    elif costs.weights + costs.context > budget:
        set_note(FIX.id, "The weights and the context alone exceed the budget. Lower n_ctx.")
    limit = current_settings().memory_bytes or machine_memory()
    model = loaded_model_of(llama)
    model.budget = MemoryBudget(costs, budget, limit, load.is_context_cut)
    model.budget.share_out(llama, model.checkpoint_store, 0)


@FIX.before(upstream.generating)
def _make_room(llama: Llama, /, tokens: Sequence[int]) -> None:
    model = loaded_model_of(llama)
    budget = model.budget
    if budget is None:
        return
    left_behind = llama.n_tokens - common_length(upstream.packed_tokens(llama), pack(tokens))
    incoming = len(tokens) if left_behind > _ANOTHER_CONVERSATION else 0
    expected = len(tokens) + _USUAL_REPLY
    may_cache = budget.share_out(llama, model.checkpoint_store, expected, incoming=incoming)
    if not may_cache and budget.after_the_reply is not None:
        budget.after_the_reply.enter_context(temporarily(llama, "cache", None))


@FIX.around(upstream.completing)
def _complete(proceed: Proceed[Any], llama: Llama, /) -> Iterator[object]:
    model = loaded_model_of(llama)
    budget = model.budget
    if budget is None:
        yield from proceed()
        return
    try:
        with ExitStack() as cleanup, temporarily(budget, "after_the_reply", cleanup):
            yield from proceed()
    except ContextFullError as error:
        if budget.is_context_cut:
            raise _beyond_the_budget(error, upstream.limit_of(llama), budget) from None
        raise
    budget.share_out(llama, model.checkpoint_store, llama.n_tokens)


def _beyond_the_budget(
    full: ContextFullError, context: int, budget: MemoryBudget
) -> ContextFullError:
    """Return the error that agents know, with the budget as its cause."""
    error = ContextFullError(full.prompt_tokens, context, full.param or "messages")
    cause = (
        f"The memory budget is {readable_size(budget.budget)}, which holds no more beside "
        f"{readable_size(budget.costs.weights)} of weights. To make room, raise --memory-bytes."
    )
    error.args = (f"{error} {cause}",)
    FIX.record("refused", f"a prompt of {full.prompt_tokens} tokens, where {context} fit")
    return error
