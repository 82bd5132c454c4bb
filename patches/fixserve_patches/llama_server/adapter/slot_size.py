"""The size of a slot's file, which has to be known before the server writes it."""

from fixserve_patches.llama_server.adapter.checkpoint_size import cache_of
from fixserve_patches.llama_server.adapter.instance import Instance

# This serves for a model whose file does not tell its shape.
_USUAL_ROW_BYTES = 2**17


class SlotSize:
    """Estimates a file's size from the model's shape, and corrects that by the latest file."""

    def __init__(self, instance: Instance, version: str) -> None:
        self._model = instance.setup.model
        self._cache = cache_of(instance.flags, version)
        self._correction = 1.0
        self.measured_per_token = 0.0

    @property
    def is_measured(self) -> bool:
        """Return whether the server has written a file yet."""
        return self.measured_per_token > 0

    def for_tokens(self, tokens: int) -> int:
        """Return the bytes of a slot that holds this many tokens."""
        return int(self._correction * self._estimate(tokens))

    def note(self, tokens: int, size: int) -> None:
        """Learn from a file that the server has written."""
        self._correction = size / self._estimate(tokens)
        self.measured_per_token = size / tokens

    def _estimate(self, tokens: int) -> int:
        return self._model.sequence_bytes(self._cache, tokens) or tokens * _USUAL_ROW_BYTES
