"""Keeps the account of what llama-server's drafts have saved and cost, in plain steps."""

# Old gains must not pay for losses for ever.
_MOST_SAVED = 1000
_STEPS_FOR_A_START = 300


class Balance:
    """The account for a model on which each drafted token costs `token_cost` of a plain step."""

    def __init__(self, token_cost: float) -> None:
        self._token_cost = token_cost
        self._saved = 0.0
        self._conversation = 0

    def note_reply(self, *, drafted: int, accepted: int, conversation: int) -> None:
        """Add a reply, after which the `conversation` has so many tokens."""
        self._saved = min(self._saved + accepted - self._token_cost * drafted, _MOST_SAVED)
        self._conversation = conversation

    @property
    def is_worth_a_restart(self) -> bool:
        """Return whether drafts have lost as much as a restart would cost at worst.

        That is the start itself, and reading the latest conversation again.
        """
        return -self._saved > _STEPS_FOR_A_START + self._token_cost * self._conversation
