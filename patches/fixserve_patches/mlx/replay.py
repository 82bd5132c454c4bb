"""A later attempt at a request is steered through the tokens that its client already has.

They are held back as they come again. That rebuilds the detokenizer, stop matching, penalties and
the random state exactly, without knowing how any release keeps them.
"""

from collections.abc import Callable

from fixserve import ApiError
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.shared.retry import Retryable

_NOT_RESUMED = "The reply was interrupted and could not be resumed. Send the request again."


class NotResumedError(ApiError):
    """A later attempt cannot go on from the tokens that the client already has."""

    def __init__(self) -> None:
        super().__init__(_NOT_RESUMED, code="generation_failed")


class Replay(Retryable):
    """A request whose present attempt has `produced` so many tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.produced = 0

    def start_attempt(self) -> None:
        """Forget the last attempt, except for the tokens that it delivered."""
        self.produced = 0
        self.uid = None

    def take_token(self, token: int) -> bool:
        """Note the attempt's next token, and return whether it is new to the client.

        Raise `NotResumedError` if the client has another token in its place.
        """
        position = self.produced
        self.produced += 1
        if position >= len(self.delivered):
            self.delivered.append(token)
            return True
        if token != self.delivered[position]:
            raise NotResumedError
        return False


class QueuedReplay(Replay):
    """A request that stands in for its own response queue, and passes items on to `send`."""

    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self.send = send
        self.is_closed = False
        # This is set if the server has reported an error for the present attempt.
        self.failure: Failure | None = None

    def start_attempt(self) -> None:
        super().start_attempt()
        self.failure = None

    def fail(self, error: Exception) -> None:
        """End the reply with an error."""
        self.is_closed = True
        self.send(error)

    def deliver(self, token: int, item: object) -> bool:
        """Send the item of the attempt's next token. Return False if it is held back instead."""
        try:
            is_new = self.take_token(token)
        except NotResumedError as error:
            self.fail(error)
            return True
        if is_new:
            self.send(item)
        return is_new
