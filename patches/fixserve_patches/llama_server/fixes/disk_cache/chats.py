"""The conversations that a server is believed to hold, in its slots or beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fixserve.gateway.backend import Call
from fixserve_patches.features.checkpoints.plan import NEAR
from fixserve_patches.features.checkpoints.tokens import common_length, length
from fixserve_patches.llama_server.fixes.checkpoint_rescue.priming_plan import SPACING

_MOST = 32
_HISTORIES = ("messages", "input", "prompt")
_OPENINGS = ("system", "instructions", "tools")


@dataclass(eq=False)
class Chat:
    """`call` is its latest request. `tokens` are as far as known, and `files` have them.

    A state from a file with no checkpoints cannot go back to before its `floor`.
    """

    call: Call
    tokens: bytes = b""
    checkpoints: Sequence[int] = ()
    floor: int = 0
    files: set[str] = field(default_factory=set)
    is_saved: bool = True

    def is_continued_by(self, call: Call) -> bool:
        """Told without tokens. A client may change the last message, to move its cache marks."""
        old, new = self.call.body, call.body
        if call.bulk or any(old.get(name) != new.get(name) for name in _OPENINGS):
            return False
        name = next((name for name in _HISTORIES if name in old), "")
        before, after = old.get(name), new.get(name)
        if not (isinstance(before, (str, list)) and isinstance(after, (str, list))):
            return False
        count = len(before) - (len(before) > 2)
        return len(after) >= len(before) and after[:count] == before[:count]

    def reach(self, prompt: bytes) -> int:
        shared = common_length(self.tokens, prompt)
        goes_on = shared >= max(length(self.tokens) - NEAR, self.floor)
        return shared if goes_on or not self.floor or shared > self.floor + SPACING else 0


class Chats(list[Chat]):
    """The most recent last."""

    def for_call(self, call: Call) -> tuple[Chat, bool]:
        """Its chat, and whether that is one which the server holds."""
        known = next((chat for chat in reversed(self) if chat.is_continued_by(call)), None)
        chat = known or Chat(call)
        chat.call = call
        self[:] = [*(other for other in self if other is not chat), chat][-_MOST:]
        return chat, known is not None

    def keep_within(self, tokens: float, at_least: int) -> None:
        while len(self) > at_least and sum(length(chat.tokens) for chat in self) > tokens:
            del self[0]
