"""Watches how a reply ends, on its way to the client."""

from collections import deque

from fixserve import Chunk
from fixserve_patches.llama_server.adapter.dialects import is_progress


class LastChunks:
    """Keeps the last events of a reply, which have its token counts."""

    def __init__(self) -> None:
        self._last: deque[Chunk] = deque(maxlen=2)

    def add(self, chunk: Chunk) -> None:
        """Take note of the reply's next chunk."""
        if chunk.has_data:
            self._last.append(chunk)

    @property
    def has_output(self) -> bool:
        """Return whether the server has got beyond the prefill."""
        return any(chunk.is_whole or not is_progress(chunk) for chunk in self._last)

    @property
    def small(self) -> list[Chunk]:
        """Return those that can be parsed without holding up the gateway."""
        return [chunk for chunk in self._last if not chunk.is_large]

    @property
    def has_succeeded(self) -> bool:
        """Return whether the server has produced output for this request, and no error."""
        is_refused = any(chunk.status != 200 for chunk in self._last)
        return self.has_output and not (is_refused or any(chunk.error for chunk in self.small))
