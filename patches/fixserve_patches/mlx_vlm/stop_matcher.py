"""Finds a stop sequence in a reply that grows by one token at a time."""

from collections import deque
from collections.abc import Sequence

from fixserve_patches.mlx.adapter.core import Tokenizer

# A stop is a string or a sequence of token ids.
Stop = str | Sequence[int]


class StopMatcher:
    """Watches one sequence for its stops. It searches only the output, never the prompt."""

    def __init__(self, stops: Sequence[Stop], tokenizer: Tokenizer) -> None:
        self._texts = [stop for stop in stops if isinstance(stop, str)]
        self._ids = [list(map(int, stop)) for stop in stops if not isinstance(stop, str)]
        self._tokenizer = tokenizer
        # No token is shorter than a byte, so a text has at most as many tokens as bytes.
        lengths = [len(text.encode()) for text in self._texts] + [len(ids) for ids in self._ids]
        # The tail has one token more, since its first may lose its space when it is decoded.
        self._tail: deque[int] = deque(maxlen=max(lengths) + 1)

    def stops_at(self, token: int) -> bool:
        """Add the next token, and return whether it completes a stop."""
        self._tail.append(token)
        tail = list(self._tail)
        if any(tail[-len(ids) :] == ids for ids in self._ids):
            return True
        text = self._tokenizer.decode(tail) if self._texts else ""
        return any(stop in text for stop in self._texts)
