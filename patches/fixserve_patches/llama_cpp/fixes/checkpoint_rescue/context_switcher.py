"""Moves a `Llama`'s one context between conversations and checkpoints."""

from collections.abc import Sequence

from fixserve import record
from fixserve.journal.reporting import report
from fixserve_patches.llama_cpp.adapter.checkpoint_size import checkpoint_bytes
from fixserve_patches.llama_cpp.adapter.contents import set_tokens
from fixserve_patches.llama_cpp.adapter.memory import Memory, set_token_count, start_over
from fixserve_patches.llama_cpp.adapter.upstream import Llama, held_tokens, packed_tokens, resuming
from fixserve_patches.shared.checkpoints.recording import Recording, new_store, report_size
from fixserve_patches.shared.checkpoints.store import Conversation, Saved
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack, prefix
from fixserve_patches.shared.checkpoints.turns import Message

ID = "llama-cpp.checkpoint-rescue"

# The body of the conversation that is in the context, which costs nothing extra.
_LIVE = Saved(None, 0)


def _saved(state: bytes) -> Saved:
    return Saved(state, len(state))


class ContextSwitcher:
    def __init__(self, memory: Memory, weights_key: str) -> None:
        self._memory = memory
        self._weights_key = weights_key
        self.store = new_store()
        self._live: Conversation | None = None
        # Where a round of draft tokens began: the tokens up to there, and the state.
        self._round: tuple[bytes, bytes] | None = None
        # Per-token scores are kept for the context alone, so a switch leaves them stale.
        self.scores_are_stale = False
        # Of the call that is under way. Its chat is only a hint, and checked against the tokens.
        self.chat: tuple[Sequence[Message], dict[str, object]] = ((), {})
        self.wants_scores = False

    def use_weights(self, key: str) -> None:
        """Forget all that was saved under other adapters."""
        if key != self._weights_key:
            self._weights_key = key
            self._live = None
            self._round = None
            self.store.clear()
            report_size(self.store)

    def read_prompt(
        self, llama: Llama, tokens: list[int], boundaries: Sequence[int], system_end: int | None
    ) -> None:
        """Resume from the nearest state, and read on to the last checkpoint of this prompt."""
        prompt = pack(tokens)
        self._go_to(llama, prompt)
        for step in resuming.steps:
            step(llama, prompt)
        places = (boundaries, system_end)
        size = checkpoint_bytes(llama, len(tokens))
        recording = Recording(self.store, None, prompt, llama.n_tokens, *places, size)
        try:
            while recording.stops:
                if recording.stops[0] > llama.n_tokens:
                    llama.eval(tokens[llama.n_tokens : recording.stops[0]])
                checkpoint = _saved(self._memory.save_checkpoint())
                recording.take(checkpoint, lambda: _saved(self._memory.save_whole()))
        finally:
            self._forget_live()
            self._live = recording.conversation
            recording.finish(length(prompt), _LIVE)

    def checkpoints_for(self, held: bytes) -> dict[int, bytes]:
        """Those that fit a context with these tokens."""
        self._sync(held)
        return {at: c.state for at, c in self._live.checkpoints.items()} if self._live else {}

    def before_eval(self, llama: Llama, count: int) -> None:
        """Step back if the caller did, and mark the start of a round of draft tokens."""
        if (wanted := llama.n_tokens) and not self._memory.rewind(wanted):
            tokens = held_tokens(llama)
            self._step_back(llama, pack([*tokens, 0]))
            if llama.n_tokens < wanted:
                llama.eval(tokens[llama.n_tokens :])
        if count > 1 and llama.draft_model is not None and self._memory.recurrent and wanted:
            self._round = (packed_tokens(llama), self._memory.save_checkpoint())

    def _step_back(self, llama: Llama, prompt: bytes) -> None:
        if self._round is not None and prompt.startswith(self._round[0]):
            self._load(llama, prompt, None, self._round[1], length(self._round[0]))
            return
        self._sync(prefix(prompt, length(prompt) - 1))
        if found := self.store.nearest(None, prompt):
            self._restore(llama, prompt, *found, in_place=True)
        else:
            start_over(llama)

    def _go_to(self, llama: Llama, prompt: bytes) -> None:
        self._round = None
        # The context may hold more than is counted, such as rejected draft tokens, but not less.
        held = packed_tokens(llama) if self._memory.length >= llama.n_tokens else b""
        self._sync(held)
        shared = min(common_length(held, prompt), length(prompt) - 1)
        found = self.store.nearest(None, prompt)
        # Restoring inside the live conversation needs its body to stay where it is.
        in_place = found is not None and found[1] <= shared
        if self._live is not None and shared < self._live.anchor:
            self._park(held)
        if (found is None or in_place) and self._memory.rewind(shared):
            set_token_count(llama, shared)
        elif found is not None:
            self._restore(llama, prompt, *found, in_place=in_place)
        else:
            start_over(llama)

    def _sync(self, held: bytes) -> None:
        """The program may have changed the context since the live conversation was read."""
        if (live := self._live) is not None:
            valid = common_length(live.tokens, held)
            live.tokens = prefix(live.tokens, valid)
            live.checkpoints = {at: c for at, c in live.checkpoints.items() if at <= valid}
            live.anchor = min(live.anchor, max(live.checkpoints, default=0))

    def _park(self, held: bytes) -> None:
        """Copy out the live conversation, which the coming prompt does not continue."""
        live, self._live = self._live, None
        assert live is not None
        self.store.discard(live)
        if self._memory.whole_size() <= self.store.budget:
            body = _saved(self._memory.save_whole())
            live.tokens = held
            if self._memory.length == length(held):  # so that its reply is not read again
                live.checkpoints[length(held)] = _saved(self._memory.save_checkpoint())
            self.store.finish(live, length(held), body)
        report_size(self.store)

    def _forget_live(self) -> None:
        if self._live is not None:
            self.store.discard(self._live)
            self._live = None

    def _restore(
        self, llama: Llama, prompt: bytes, source: Conversation, position: int, *, in_place: bool
    ) -> None:
        checkpoint = source.checkpoints.get(position)
        assert source.body is not None
        body = None if in_place else source.body.state
        if checkpoint is None:
            start_over(llama)  # evicted a moment ago
        elif self._load(llama, prompt, body, checkpoint.state, position):
            record(ID, "repaired", f"resumed at token {position}")
            report(source="checkpoint")
        else:
            self.store.discard(source)

    def _load(
        self, llama: Llama, prompt: bytes, body: bytes | None, state: bytes, position: int
    ) -> bool:
        try:
            if body is not None:
                self._memory.load_whole(body)
                self.scores_are_stale = True
            self._memory.load_checkpoint(state, position)
        except RuntimeError as error:
            record(ID, "retried", f"starting over: {error}")
            start_over(llama)
            return False
        set_tokens(llama, prefix(prompt, position))
        return True
