"""Closes a thought that has used up its budget or runs in a loop, so that the model answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fixserve import record
from fixserve.protocol.events import Reasoning
from fixserve_patches.shared.loops.repetition import CHECK_EVERY, IN_REASONING, is_a_loop
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts

# A thought is closed between characters, and a model may have to open it first. Either takes
# fewer tokens than this.
_TRIES_AT_THE_BUDGET = 8
_PART_OF_A_CHARACTER = "\ufffd"


@dataclass
class ThoughtCloser:
    """Chooses a reply's next tokens in the model's place when its thought has to end.

    It looks at the reply only now and then, since that makes a GPU wait. What it chooses depends on
    the reply's tokens alone, so it is the same on each rank and in each attempt, and a rejected
    draft can be taken back. `loop_fix` is the id of the fix that wants loops closed, if one does.
    """

    parts: ReplyParts
    closing_tokens: Sequence[int]
    decode: Callable[[list[int]], str]
    budget: int | None = None
    loop_fix: str | None = None
    # The reply had so many tokens when the latest closing began.
    _closing_from: int | None = None

    def next_token(self, count: int, tokens: Callable[[], Sequence[int]]) -> int | None:
        """Return the token that must follow the reply's `count` `tokens`, or None if any may."""
        start = self._closing_from
        if start is not None and start < count < start + len(self.closing_tokens):
            return self.closing_tokens[count - start]
        if start is not None and count <= start:
            self._closing_from = None
        if not self._must_close(count, tokens):
            return None
        self._closing_from = count
        return self.closing_tokens[0]

    def _must_close(self, count: int, tokens: Callable[[], Sequence[int]]) -> bool:
        is_time_to_check = count % CHECK_EVERY == 0
        if self.budget is not None and count >= self.budget:
            is_due = is_time_to_check or count < self.budget + _TRIES_AT_THE_BUDGET
            return is_due and self._is_in_a_thought(tokens())
        if not (is_time_to_check and count):
            return False
        # They are read in any case, which keeps MLX's lazy record of them short.
        written = tokens()
        if self.loop_fix and is_a_loop(written, IN_REASONING) and self._is_in_a_thought(written):
            record(self.loop_fix, "repaired", f"closed a thought that looped, at token {count}")
            return True
        return False

    def _is_in_a_thought(self, tokens: Sequence[int]) -> bool:
        text = self.decode(list(tokens))
        return not text.endswith(_PART_OF_A_CHARACTER) and self.parts.at_end_of(text) is Reasoning
