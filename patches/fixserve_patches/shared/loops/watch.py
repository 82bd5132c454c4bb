"""Tells a server in Python when a reply has to end, since it runs in a loop."""

from collections.abc import Callable

from fixserve import record
from fixserve.protocol.paths import Body
from fixserve_patches.shared.loops.repetition import (
    CHECK_EVERY,
    IN_A_CALL,
    IN_AN_ANSWER,
    LONGEST_PERIOD,
    is_a_loop,
)
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts

CUT = "cut a reply that looped, at token {}"


def is_guarded(body: Body) -> bool:
    """Return False for a request that asks for a reply without an end, as a benchmark does."""
    return not body.get("ignore_eos")


class LoopWatch:
    """Follows one reply. `parts` is asked only about one that is found to repeat itself."""

    def __init__(
        self, fix_id: str, decode: Callable[[list[int]], str], parts: Callable[[], ReplyParts]
    ) -> None:
        self._fix_id = fix_id
        self._decode = decode
        self._parts = parts
        self._tokens: list[int] = []
        # This holds for as long as the present run of repeats lasts.
        self._is_in_a_call = False

    def ends_with(self, token: int) -> bool:
        """Take the next token, and return whether it has to be the last."""
        self._tokens.append(token)
        count = len(self._tokens)
        if count % CHECK_EVERY or not self._loops():
            return False
        record(self._fix_id, "repaired", CUT.format(count))
        return True

    def _loops(self) -> bool:
        if not is_a_loop(self._tokens, IN_AN_ANSWER):
            self._is_in_a_call = False
            return False
        if not self._is_in_a_call:
            if not self._is_inside_one_call():
                return True
            self._is_in_a_call = True
        return is_a_loop(self._tokens, IN_A_CALL)

    def _is_inside_one_call(self) -> bool:
        """Return False for text, and for the same whole call that is written again and again."""
        text = self._decode(self._tokens)
        earlier = self._decode(self._tokens[: -2 * LONGEST_PERIOD])
        return self._parts().is_inside_one_call(text, earlier)
