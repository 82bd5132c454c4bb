"""Shares out what a model leaves of the budget among the caches."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from fixserve.records import set_bytes
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.checkpoint_size import checkpoint_bytes
from fixserve_patches.llama_cpp.adapter.context_state import memory_of
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.llama_cpp.fixes.memory_budget.costs import Costs
from fixserve_patches.llama_cpp.fixes.memory_budget.fitting import NEWEST_CHECKPOINTS
from fixserve_patches.shared.checkpoints.store import CheckpointStore
from fixserve_patches.shared.disk.process import DISK

# A state exists this many times over on its way out of the context, or into it.
_COPIES = 3


@dataclass
class MemoryBudget:
    """The budget of one loaded model.

    `limit` is the budget if the user has set it, and else the machine's memory. The newest
    conversation's checkpoints, and a state on its way into the context or out, may go that far.
    """

    costs: Costs
    budget: int
    limit: int
    is_context_cut: bool = False
    # While a reply is written, this undoes at its end what was changed for it.
    after_the_reply: ExitStack | None = None
    # The most tokens so far. It never falls, as used pages stay in use.
    _longest: int = 0
    # What the model and upstream's cache took when the budget was last shared out.
    _in_use: int = 0

    def share_out(
        self, llama: Llama, store: CheckpointStore | None, tokens: int, *, incoming: int = 0
    ) -> bool:
        """Make room for that many tokens. Return whether upstream's cache may take a new entry.

        A state of `incoming` tokens may be about to be read from the disk.
        """
        self._longest = min(max(self._longest, tokens), llama.n_ctx())
        taken = self.costs.taken(self._longest, llama.n_batch)
        spare = self.budget - taken
        for_newest = max(min(self._newest_checkpoint_bytes(llama), self.limit - taken), 0)
        for_others = spare - for_newest - _COPIES * self.costs.state(self._longest)

        own_cache = getattr(llama, "cache", None)
        scores = self._copied_score_bytes(llama) if own_cache else 0
        may_cache = for_others >= scores
        if may_cache:
            for_others -= scores
        for_others = max(for_others, 0)

        # Only upstream's cache in memory has these. It shares equally with the checkpoints.
        cached_states = getattr(own_cache, "cache_state", None)
        if store is not None and cached_states is not None:
            for_others //= 2
        held = _limit_cache(cached_states, for_others if may_cache else 0)
        self._in_use = taken + held
        if store is not None:
            # The last of the newest checkpoints is only ever on its way.
            store.limit_to(for_others + for_newest - for_newest // NEWEST_CHECKPOINTS)
            held += store.nbytes

        restoring = self.costs.state(incoming) if incoming else 0
        DISK.write_queue.room = max(spare - held - restoring, 0)
        if DISK.write_queue.nbytes > DISK.write_queue.room:
            DISK.write_queue.write()
        set_bytes("memory", held=taken + held, budget=self.budget)
        return may_cache

    def free_bytes(self, store: CheckpointStore | None) -> int:
        """Return what is left up to the limit, beside all that the caches hold now."""
        checkpoints = 0 if store is None else store.nbytes
        return max(self.limit - self._in_use - checkpoints - DISK.write_queue.nbytes, 0)

    def _newest_checkpoint_bytes(self, llama: Llama) -> int:
        memory = memory_of(llama)
        if not memory.needs_checkpoints:
            return 0
        size = checkpoint_bytes(llama, self._longest)
        if not size:  # the GGUF file does not show it for every architecture
            size = self.costs.state(min(memory.window, self._longest))
        return NEWEST_CHECKPOINTS * max(size, self.costs.recurrent_bytes)

    def _copied_score_bytes(self, llama: Llama) -> int:
        """Return the bytes of logits that upstream's cache copies with each state."""
        if upstream.keeps_all_logits(llama):
            return self.costs.logits_bytes * self._longest
        # Loading an entry also fills a batch of rows that are otherwise never used.
        return 2 * self.costs.logits_bytes * min(llama.context_params.n_batch, self._longest)


def _limit_cache(states: Any, room: int) -> int:
    """Drop the oldest entries of upstream's cache until the rest fit, and return their size."""
    while states:
        size = sum(_size_of(state) for state in states.values())
        if size <= room:
            return size
        states.popitem(last=False)
    return 0


def _size_of(state: Any) -> int:
    """Return the size of an entry, of which upstream counts neither the scores nor the tokens."""
    return int(state.llama_state_size + state.scores.nbytes + state.input_ids.nbytes)
