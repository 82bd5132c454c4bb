"""The conversations that a server is believed to hold, in its slots or beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.turns import LEAST_KEPT, is_next_turn
from fixserve_patches.llama_server.fixes.checkpoint_rescue.priming_plan import SPACING
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import common_length, length

_MOST = 32
# A chat whose body was dropped is still recognised, at the cost of tokenizing its next turn.
_MOST_BODY_BYTES = 2 * 2**20


@dataclass(eq=False)
class Chat:
    """A conversation. `body` and `headers` are those of its latest request.

    `tokens` are as far as known, and `files` have them. `untokenized` is a request that waits to
    be saved, until `tokens` are its own. A state from a file with no checkpoints cannot go back to
    before its `floor`.
    """

    body: Body = field(default_factory=dict)
    body_bytes: int = 0
    headers: Headers = field(default_factory=list)
    untokenized: GatewayRequest | None = None
    tokens: bytes = b""
    reply_tokens: int = 0
    checkpoints: Sequence[int] = ()
    floor: int = 0
    files: set[str] = field(default_factory=set)
    needs_saving: bool = False

    def reach(self, prompt: bytes) -> int:
        """Return how many tokens of a prompt the server can take from this chat's state."""
        shared = common_length(self.tokens, prompt)
        if shared >= max(length(self.tokens) - NEAR, self.floor):
            return shared
        if self.checkpoints and shared < min(self.checkpoints) - NEAR:  # it has dropped older ones
            return 0
        return shared if not self.floor or shared > self.floor + SPACING else 0

    def wait_for_saving(self, request: GatewayRequest) -> None:
        """Have the state of this request saved when the server is next idle."""
        self.untokenized = request
        self.needs_saving = True

    def stop_waiting(self) -> None:
        """Note that it was saved, or never will be."""
        self.untokenized = None
        self.needs_saving = False


class Chats(list[Chat]):
    """The conversations of one run of a model, with the most recent last."""

    def for_request(self, request: GatewayRequest) -> tuple[Chat, bool]:
        """Return a request's chat, and whether that is one which the server holds."""
        known = next((chat for chat in reversed(self) if is_next_turn(chat.body, request)), None)
        chat = known or Chat()
        chat.body = request.body
        chat.body_bytes = len(request.data)
        chat.headers = request.headers
        self[:] = [*(other for other in self if other is not chat), chat][-_MOST:]
        return chat, known is not None

    def nearest(self, prompt: bytes, *, has_one_slot_filled: bool) -> tuple[Chat, int]:
        """Return the chat from which the server can take most of a prompt, and how much that is.

        The last chat is the prompt's own. With one slot filled, all but the one before that are in
        the RAM cache.
        """
        reaches = {chat: chat.reach(prompt) for chat in self}
        for chat in self[:-2] if has_one_slot_filled else ():
            if reaches[chat] < LEAST_KEPT * length(chat.tokens):
                reaches[chat] = 0
        return max(reaches.items(), key=lambda pair: pair[1])

    def unsaved(self) -> list[Chat]:
        """Return those that wait to be saved."""
        return [chat for chat in self if chat.needs_saving]

    def keep_within(self, tokens: float, at_least: int) -> None:
        """Forget the oldest chats until the rest have at most so many tokens."""
        while len(self) > at_least and sum(length(chat.tokens) for chat in self) > tokens:
            del self[0]

    def release_memory(self, slots: int) -> None:
        """Drop the requests that no slot holds any more, and the bodies beyond the bound."""
        for chat in self.unsaved()[:-slots]:
            chat.stop_waiting()
        room = _MOST_BODY_BYTES
        for chat in reversed(self):
            if chat.body_bytes <= room:
                room -= chat.body_bytes
            elif chat.untokenized is None:
                chat.body = {}
                chat.body_bytes = 0
