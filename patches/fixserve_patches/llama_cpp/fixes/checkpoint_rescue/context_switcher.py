"""Moves a `Llama`'s one context between conversations and checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from fixserve import record
from fixserve.journal.reporting import report
from fixserve_patches.llama_cpp.adapter.checkpoint_size import checkpoint_bytes
from fixserve_patches.llama_cpp.adapter.context_state import set_tokens, start_over
from fixserve_patches.llama_cpp.adapter.memory import Memory, set_token_count
from fixserve_patches.llama_cpp.adapter.upstream import Llama, held_tokens, packed_tokens, resuming
from fixserve_patches.shared.checkpoints.recording import Recording, new_store, report_size
from fixserve_patches.shared.checkpoints.store import Conversation, Saved
from fixserve_patches.shared.checkpoints.tokens import (
    common_length,
    length,
    pack,
    prefix,
    stretch,
    unpack,
)
from fixserve_patches.shared.checkpoints.turns import Message

ID = "llama-cpp.checkpoint-rescue"

# This stands for the body of the conversation that is in the context, which costs nothing extra.
_IN_THE_CONTEXT = Saved(None, 0)


@dataclass
class Hints:
    """Holds what is known of the call that is under way. Its chat is checked against its tokens."""

    messages: Sequence[Message] = ()
    template_options: dict[str, object] = field(default_factory=dict)
    wants_scores: bool = False


class _DraftRound(NamedTuple):
    """The `tokens` before a round of draft tokens, and the checkpoint that was taken there."""

    tokens: bytes
    checkpoint: bytes


class ContextSwitcher:
    """Keeps one model's checkpoints, and copies out each conversation that leaves its context."""

    def __init__(self, memory: Memory, weights_key: str) -> None:
        self.store = new_store()
        self.hints = Hints()
        # Upstream keeps each token's logits outside the saved state, so a switch leaves them stale.
        self.scores_are_stale = False
        self._memory = memory
        self._weights_key = weights_key
        # The conversation that is in the context.
        self._live: Conversation | None = None
        self._draft_round: _DraftRound | None = None

    def use_weights(self, key: str) -> None:
        """Forget all that was saved under other adapters."""
        if key != self._weights_key:
            self._weights_key = key
            self._live = None
            self._draft_round = None
            self.store.clear()
            report_size(self.store)

    def read_prompt(
        self,
        llama: Llama,
        prompt: bytes,
        boundaries: Sequence[int],
        system_end: int | None,
        free_bytes: Callable[[], int],
    ) -> None:
        """Resume from the nearest state, and read on to the last checkpoint of this prompt.

        `free_bytes` gives what the memory budget has left for a copy of the context.
        """
        self._go_to(llama, prompt, free_bytes)
        for step in resuming.steps:
            step(llama, prompt)
        size = checkpoint_bytes(llama, length(prompt))
        start = llama.n_tokens
        recording = Recording(self.store, None, prompt, start, boundaries, system_end, size)
        try:
            while recording.stops:
                stop = recording.stops[0]
                if stop > llama.n_tokens:
                    llama.eval(unpack(stretch(prompt, llama.n_tokens, stop)))
                recording.take(self._save_checkpoint(), partial(self._save_body, free_bytes))
        finally:
            self._forget_live()
            self._live = recording.conversation
            recording.finish(length(prompt), _IN_THE_CONTEXT)

    def checkpoints_for(self, held: bytes) -> dict[int, bytes]:
        """Return the checkpoints that fit a context with these tokens, by their position."""
        self._trim_live_to(held)
        if self._live is None:
            return {}
        return {position: saved.state for position, saved in self._live.checkpoints.items()}

    def before_eval(self, llama: Llama, count: int) -> None:
        """Step back if the caller did, and mark the start of a round of draft tokens."""
        wanted = llama.n_tokens
        if not wanted:
            return
        if not self._memory.rewind(wanted):
            tokens = held_tokens(llama)
            # A prompt's last token is never restored, so this one gets a token more.
            self._step_back(llama, pack([*tokens, 0]))
            if llama.n_tokens < wanted:
                llama.eval(tokens[llama.n_tokens :])
        if count > 1 and llama.draft_model is not None and self._memory.recurrent:
            self._draft_round = _DraftRound(packed_tokens(llama), self._memory.save_checkpoint())

    def _save_checkpoint(self) -> Saved:
        state = self._memory.save_checkpoint()
        return Saved(state, len(state))

    def _save_body(self, free_bytes: Callable[[], int]) -> Saved | None:
        """Return a copy of the whole context, or None if it fits neither the store nor memory."""
        if self._memory.whole_size() > min(self.store.budget, free_bytes()):
            return None
        state = self._memory.save_whole()
        return Saved(state, len(state))

    def _step_back(self, llama: Llama, prompt: bytes) -> None:
        """Go to the last checkpoint on a prompt that the context has gone past."""
        draft_round = self._draft_round
        if draft_round is not None and prompt.startswith(draft_round.tokens):
            self._load(llama, prompt, None, draft_round.checkpoint, length(draft_round.tokens))
            return
        self._trim_live_to(prefix(prompt, length(prompt) - 1))
        if found := self.store.nearest(None, prompt):
            self._restore(llama, prompt, *found, in_place=True)
        else:
            start_over(llama)

    def _go_to(self, llama: Llama, prompt: bytes, free_bytes: Callable[[], int]) -> None:
        """Bring the context to the longest prefix of a new prompt that memory holds."""
        self._draft_round = None
        # The context may hold more than is counted, such as rejected draft tokens, but not less.
        held = packed_tokens(llama) if self._memory.length >= llama.n_tokens else b""
        self._trim_live_to(held)
        shared = min(common_length(held, prompt), length(prompt) - 1)
        found = self.store.nearest(None, prompt)
        # Restoring inside the live conversation needs its body to stay where it is.
        in_place = found is not None and found[1] <= shared
        if self._live is not None and shared < self._live.anchor:
            self._copy_out(self._live, held, free_bytes)
        if (found is None or in_place) and self._memory.rewind(shared):
            set_token_count(llama, shared)
        elif found is not None:
            self._restore(llama, prompt, *found, in_place=in_place)
        else:
            start_over(llama)

    def _trim_live_to(self, held: bytes) -> None:
        """Cut the live conversation to what is still held, as a program may change the context."""
        live = self._live
        if live is None:
            return
        valid = common_length(live.tokens, held)
        live.tokens = prefix(live.tokens, valid)
        live.checkpoints = {at: saved for at, saved in live.checkpoints.items() if at <= valid}
        live.anchor = min(live.anchor, max(live.checkpoints, default=0))

    def _copy_out(self, live: Conversation, held: bytes, free_bytes: Callable[[], int]) -> None:
        """Move the live conversation to the store, as the coming prompt does not continue it."""
        body = self._save_body(free_bytes)
        self._forget_live()
        if body is not None:
            live.tokens = held
            if self._memory.length == length(held):  # so that its reply is not read again
                live.checkpoints[length(held)] = self._save_checkpoint()
            self.store.finish(live, length(held), body)
        report_size(self.store)

    def _forget_live(self) -> None:
        if self._live is not None:
            self.store.discard(self._live)
            self._live = None

    def _restore(
        self, llama: Llama, prompt: bytes, source: Conversation, position: int, *, in_place: bool
    ) -> None:
        """Load a checkpoint, with its conversation's body unless the rows are `in_place`."""
        checkpoint = source.checkpoints.get(position)
        assert source.body is not None
        body = None if in_place else source.body.state
        if checkpoint is None:  # it was evicted a moment ago
            start_over(llama)
        elif self._load(llama, prompt, body, checkpoint.state, position):
            record(ID, "repaired", f"resumed at token {position}")
            report(source="checkpoint", saved=position)
        else:
            self.store.discard(source)

    def _load(
        self, llama: Llama, prompt: bytes, body: memoryview | None, checkpoint: bytes, position: int
    ) -> bool:
        """Load a state, and return whether that worked. If not, the context is left empty."""
        try:
            if body is not None:
                self._memory.load_whole(body)
                self.scores_are_stale = True
            self._memory.load_checkpoint(checkpoint, position)
        except RuntimeError as error:
            record(ID, "retried", f"starting over: {error}")
            start_over(llama)
            return False
        set_tokens(llama, prefix(prompt, position))
        return True
