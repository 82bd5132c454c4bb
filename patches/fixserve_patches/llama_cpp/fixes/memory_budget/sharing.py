"""Shares out what a model leaves of the budget among the caches."""

from dataclasses import dataclass
from typing import Any

from fixserve.records import set_bytes
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.checkpoint_size import checkpoint_bytes
from fixserve_patches.llama_cpp.adapter.memory import Memory
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.llama_cpp.fixes.memory_budget.costs import Costs
from fixserve_patches.llama_cpp.fixes.memory_budget.fitting import NEWEST_CHECKPOINTS
from fixserve_patches.shared.disk.process import DISK

# Of a state, on its way out of the context or into it.
_COPIES = 3


@dataclass
class Shares:
    """The budget of one loaded model.

    `most` is the budget if the user has set it, and else the machine's memory. The newest
    conversation's checkpoints may go that far. `longest` never falls, as used pages stay in use.
    """

    costs: Costs
    budget: int
    most: int
    is_context_cut: bool = False
    longest: int = 0

    def share_out(self, llama: Llama, tokens: int, *, incoming: int = 0) -> bool:
        """Make room for that many tokens. Return whether upstream's cache may take a new entry.

        A state of `incoming` tokens may be about to be read from the disk.
        """
        self.longest = min(max(self.longest, tokens), llama.n_ctx())
        taken = self.costs.taken(self.longest, llama.n_batch)
        spare = self.budget - taken
        newest = max(min(self._newest_checkpoints(llama), self.most - taken), 0)
        others = spare - newest - _COPIES * self.costs.state(self.longest)
        states: Any = getattr(getattr(llama, "cache", None), "cache_state", None)
        switcher = getattr(llama, "fixserve_switcher", None)
        scores = self._copied_scores(llama) if getattr(llama, "cache", None) else 0
        may_cache = others >= scores
        others = max(others - scores if may_cache else others, 0)
        if switcher and states is not None:
            others //= 2
        held = _limit_cache(states, others if may_cache else 0)
        if switcher:
            # The last of them is only ever on its way.
            switcher.store.limit_to(others + newest - newest // NEWEST_CHECKPOINTS)
            held += switcher.store.nbytes
        restoring = self.costs.state(incoming) if incoming else 0
        DISK.write_queue.room = max(spare - held - restoring, 0)
        if DISK.write_queue.nbytes > DISK.write_queue.room:
            DISK.write_queue.write()
        set_bytes("memory", held=taken + held, budget=self.budget)
        return may_cache

    def _newest_checkpoints(self, llama: Llama) -> int:
        memory = Memory.of(llama)
        if not memory.needs_checkpoints:
            return 0
        # The GGUF file does not tell it for every architecture.
        size = checkpoint_bytes(llama, self.longest)
        size = size or self.costs.state(min(memory.window, self.longest))
        return NEWEST_CHECKPOINTS * max(size, self.costs.recurrent_bytes)

    def _copied_scores(self, llama: Llama) -> int:
        """Return the bytes of logits that upstream's cache copies with each state."""
        if upstream.keeps_all_logits(llama):
            return self.costs.logits_bytes * self.longest
        # Loading an entry also fills a batch of rows that are otherwise never used.
        return 2 * self.costs.logits_bytes * min(llama.context_params.n_batch, self.longest)


def _limit_cache(states: Any, room: int) -> int:
    """Drop the oldest entries of upstream's cache until the rest fit, and return their size."""
    while states:
        # Upstream counts neither the scores nor the tokens.
        sizes = (s.llama_state_size + s.scores.nbytes + s.input_ids.nbytes for s in states.values())
        if (size := sum(sizes)) <= room:
            return int(size)
        states.popitem(last=False)
    return 0
