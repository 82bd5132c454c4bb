"""A later attempt at a request is steered through the tokens that its client already has.

They are held back as they come again. That rebuilds the detokenizer, stop matching, penalties and
the random state exactly, without knowing how any release keeps them.
"""

from fixserve import ApiError


class Replay:
    """The tokens that a client has. `produced` counts those of the present attempt."""

    def __init__(self) -> None:
        self.delivered: list[int] = []
        self.produced = 0

    def is_new(self, token: int) -> bool:
        """Note the attempt's next token. It raises if the client has got another in its place."""
        position, self.produced = self.produced, self.produced + 1
        if position >= len(self.delivered):
            self.delivered.append(token)
            return True
        if token != self.delivered[position]:
            message = "The reply was interrupted and could not be resumed. Send the request again."
            raise ApiError(message, code="generation_failed")
        return False
