"""Guesses how a reply goes on, from an earlier place where the same tokens stand."""

from collections.abc import Iterable
from itertools import cycle, islice

# The ends of the conversation that are searched for, in tokens.
_ENDINGS = (3, 6, 12, 24)


class Lookup:
    """A conversation's tokens. Its last `matched` ones stand earlier in it too, or that is 0."""

    def __init__(self, tokens: Iterable[int]) -> None:
        # With a character for each token, a search of 100,000 needs no index and under 1 ms.
        self._text = "".join(map(chr, tokens))
        self._source = 0
        self.matched = 0
        self._search()

    def __len__(self) -> int:
        return len(self._text)

    def guess(self, count: int) -> list[int]:
        """Return `count` tokens as they followed the match, or none if there is no match."""
        if not self.matched:
            return []
        # A match that is near the end is a repetition, which goes on with the same period.
        following = cycle(self._text[self._source : self._source + count])
        return list(map(ord, islice(following, count)))

    def append(self, token: int) -> bool:
        """Add the next token, and return whether it is the one that was guessed."""
        was_guessed = self.guess(1) == [token]
        self._text += chr(token)
        if was_guessed:
            self._source += 1
            self.matched += 1
        else:
            self._search()
        return was_guessed

    def _search(self) -> None:
        """Find the latest of the places that end most like the conversation does now."""
        self.matched = 0
        end = len(self._text) - 1
        for length in _ENDINGS:
            start = self._text.rfind(self._text[-length:], 0, max(end, 0))
            if start < 0:
                return
            end = start + length
            self._source = end
            self.matched = length
