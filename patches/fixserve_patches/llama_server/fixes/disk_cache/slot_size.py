"""The size of a slot's file, which has to be known before the server writes it."""

from collections.abc import Callable

from fixserve_patches.llama_server.adapter.instance import Instance


class SlotSize:
    """Reckons it from the model's shape, and corrects that by the latest file."""

    def __init__(self, reckon: Callable[[int], int]) -> None:
        self._reckon = reckon
        self._correction = 1.0
        self.measured_per_token = 0.0

    @staticmethod
    def of(instance: Instance) -> "SlotSize":
        return SlotSize(lambda tokens: 2048 * tokens)

    @property
    def is_measured(self) -> bool:
        """Whether the server has written a file yet."""
        return self.measured_per_token > 0

    def for_tokens(self, tokens: int) -> int:
        """Return the bytes of a slot that holds this many tokens."""
        return int(self._correction * self._reckon(tokens))

    def note(self, tokens: int, size: int) -> None:
        """Learn from a file that the server has written."""
        self._correction = size / self._reckon(tokens)
        self.measured_per_token = size / tokens
