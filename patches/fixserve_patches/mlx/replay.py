"""A later attempt at a request is steered through the tokens that its client already has.

They are held back as they come again. That rebuilds the detokenizer, stop matching, penalties and
the random state exactly, without knowing how any release keeps them.
"""

from collections.abc import Callable

from fixserve import ApiError
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.recovery import Recovery


class Replay:
    """A request whose items go to `send`. Its present attempt has `produced` tokens, as `uid`.

    One that is `alone` is suspected of a failure, and runs with no other.
    """

    def __init__(self, send: Callable[[object], None]) -> None:
        self.send = send
        self.delivered: list[int] = []
        self.alone = self.is_closed = False
        self.recovery = Recovery()
        self.start_attempt()

    def start_attempt(self) -> None:
        self.produced = 0
        self.uid: int | None = None
        self.failure: Failure | None = None

    def fail(self, error: Exception) -> None:
        self.is_closed = True
        self.send(error)

    def deliver(self, token: int, item: object) -> bool:
        """Sends the attempt's next token. False if it is held back, since the client has it."""
        position, self.produced = self.produced, self.produced + 1
        if position >= len(self.delivered):
            self.delivered.append(token)
            self.send(item)
        elif token == self.delivered[position]:
            return False
        else:
            message = "The reply was interrupted and could not be resumed. Send the request again."
            self.fail(ApiError(message, code="generation_failed"))
        return True
