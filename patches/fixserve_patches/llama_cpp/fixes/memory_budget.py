"""Checkpoints and the prompt cache take memory with no regard to the weights and the context.

Gives them only what those leave of one budget. A prompt that can never fit it gets 400.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from fixserve import ModuleFix, Proceed, attached, set_note, temporarily
from fixserve.events import set_bytes
from fixserve.host.activation import current_settings
from fixserve_patches.features.disk.backlog import BACKLOG
from fixserve_patches.features.disk.identity import model_files
from fixserve_patches.features.memory.budget import budget_for, machine_memory, never_fits
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.contents import CONTENTS, Contents
from fixserve_patches.llama_cpp.adapter.memory import Memory, start_over
from fixserve_patches.llama_cpp.adapter.upstream import Llama

FIX = ModuleFix(
    __name__,
    serving=True,
    requires=("llama-cpp.graceful-decode",),
    seams=(*CONTENTS, upstream.keeps_all_logits),
)

_FLOAT_BYTES = 4
_USUAL_REPLY = 512
_SMALL_BATCH = 64
# Of a state, on its way out of the context or into it.
_COPIES = 3


@dataclass
class _Costs:
    """A token takes `row` in the context, which is all there from the start, and `scores`.

    `vocabulary` is the size of one token's scores, whether or not they are kept.
    """

    weights: int
    budget: int | None
    scores: int
    vocabulary: int
    row: float = 0
    fixed: int = 0
    longest: int = 0


def _costs_of(llama: Llama) -> _Costs:
    files = (*model_files(llama.model_path), *model_files(llama.lora_path))
    weights = sum(file.stat().st_size for file in files if file.exists())
    vocabulary = llama.n_vocab() * _FLOAT_BYTES
    scores = vocabulary * upstream.keeps_all_logits(llama)
    return _Costs(weights, budget_for(FIX.id, weights, machine_memory()), scores, vocabulary)


def _measure(llama: Llama, costs: _Costs) -> None:
    """On what the context holds. Only a budget that was set is worth a few tokens for that."""
    memory = Memory.of(llama)
    if is_probe := not memory.length and current_settings().memory_bytes is not None:
        llama.eval([0] * min(32, llama.n_ctx() - 1))
    if memory.length > 0:
        costs.fixed = len(memory.save_checkpoint()) if memory.recurrent else 0
        costs.row = max(memory.whole_size() - costs.fixed, 1) / memory.length
        if memory.window:  # only its latest rows may be saved
            costs.fixed = int(costs.row * memory.window)
    if is_probe:
        start_over(llama)


@FIX.at(upstream.generating)
def _make_room(llama: Llama, /, tokens: Sequence[int]) -> None:
    costs = attached(llama, "costs", lambda: _costs_of(llama))
    if (budget := costs.budget) is None or upstream.context_of(llama).memory is None:
        return
    # An image may have far more rows than positions, which would overstate the cost of a token.
    if not costs.row and Contents.of(llama).is_reproducible:
        _measure(llama, costs)
    needed = int(costs.fixed + len(tokens) * (costs.row + costs.scores))
    # By default the system has the say: it has granted this context already.
    if current_settings().memory_bytes and costs.weights + needed > budget:
        raise never_fits(FIX.id, len(tokens), needed, costs.weights, budget)
    costs.longest = min(max(costs.longest, len(tokens) + _USUAL_REPLY), llama.n_ctx())
    taken = int(costs.weights + costs.row * llama.n_ctx() + costs.scores * costs.longest)
    if costs.weights + costs.row * llama.n_ctx() > budget:
        set_note(FIX.id, "The weights and the context alone exceed the budget. Lower n_ctx.")
    room = max(budget - taken - int(_COPIES * (costs.fixed + costs.row * costs.longest)), 0)
    BACKLOG.room = room - (held := _limit(llama, room))
    if BACKLOG.nbytes > BACKLOG.room:
        BACKLOG.write()
    set_bytes("memory", held=taken + held, budget=budget)
    if (undoing := getattr(llama, "fixserve_undoing", None)) is None:
        return
    if getattr(llama, "cache", None) and room < llama.n_batch * costs.vocabulary:
        # Upstream would copy the context and a batch of scores for it.
        undoing.enter_context(temporarily(llama, "cache", None))
    if not room and current_settings().memory_bytes and llama.n_batch > _SMALL_BATCH:
        undoing.enter_context(temporarily(llama, "n_batch", _SMALL_BATCH))


@FIX.at(upstream.completing)
def _complete(proceed: Proceed[Any], llama: Llama, /) -> Iterator[object]:
    vars(llama).setdefault("fixserve_undoing", None)
    with ExitStack() as undoing, temporarily(llama, "fixserve_undoing", undoing):
        yield from proceed()


def _limit(llama: Llama, room: int) -> int:
    """Shares it out between the checkpoints and upstream's cache. Returns what they hold."""
    held, cache = 0, getattr(llama, "cache", None)
    states: Any = getattr(cache, "cache_state", None)
    switcher = getattr(llama, "fixserve_switcher", None)
    share = room // 2 if switcher and states is not None else room
    if switcher:
        switcher.store.limit_to(share)
        held = switcher.store.nbytes
    while states:
        # Upstream counts neither the scores nor the tokens.
        sizes = (s.llama_state_size + s.scores.nbytes + s.input_ids.nbytes for s in states.values())
        if (size := sum(sizes)) <= share:
            return held + int(size)
        states.popitem(last=False)
    return held
