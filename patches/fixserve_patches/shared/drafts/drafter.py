"""Answers a server's steps of one token from passes over a draft.

The server goes on as usual: it gives the model a token, gets logits, and samples from them. A pass
has only computed some of those logits early. So no sampler, penalty, grammar or stop is involved,
and a sampled reply keeps its distribution.
"""

import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from fixserve_patches.shared.drafts.lookup import Lookup
from fixserve_patches.shared.drafts.policy import DraftPolicy

Logits = TypeVar("Logits")

# A plain step's time depends on the length of the conversation, so each reply measures its own.
_PLAIN_STEPS_NEEDED = 3
_PLAIN_STEPS_KEPT = 9


class Passes(Generic[Logits]):
    """The passes of a model over one sequence's KV cache, as a server has to provide them."""

    def room(self) -> int:
        """Return the most tokens that the next pass can read."""
        return sys.maxsize

    def run(self, tokens: list[int]) -> list[Logits]:
        """Read tokens, and return the logits after each."""
        raise NotImplementedError

    def take_back(self, count: int) -> list[int]:
        """Take the last tokens of the latest pass out of the cache.

        Return those before them that had to go too, and must be read again.
        """
        raise NotImplementedError


@dataclass
class _Round:
    """The steps from one pass of the model to the next. `rows` is 0 if no draft was read."""

    began: float
    is_plain: bool
    follows_a_plain_one: bool
    rows: int = 0
    tokens: int = 1


class Drafter(Generic[Logits]):
    """Drafts for one reply. `accepted` counts the tokens that have needed no pass."""

    def __init__(
        self,
        passes: Passes[Logits],
        policy: DraftPolicy,
        conversation: Iterable[int],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._passes = passes
        self._policy = policy
        self._clock = clock
        self._lookup = Lookup(conversation)
        # The cache holds these drafted tokens beyond the reply. Each has the logits after it.
        self._ahead: deque[tuple[int, Logits]] = deque()
        self._round: _Round | None = None
        self._plain_seconds: deque[float] = deque(maxlen=_PLAIN_STEPS_KEPT)
        self.accepted = 0

    @property
    def length(self) -> int:
        """The number of the conversation's tokens that it knows."""
        return len(self._lookup)

    def note_token(self, token: int) -> None:
        """Add the token of the latest step to the conversation."""
        matched = self._lookup.matched
        self._policy.note_token(matched, self._lookup.append(token))

    def step(self, read_token: Callable[[], int]) -> Logits | None:
        """Return the logits after the next token, or None if the server is to take a plain step.

        Reading that token may mean waiting for the device, so it is read only for a likely draft.
        """
        if self._ahead:
            return self._after_a_draft(read_token())
        guess = self._worthwhile_guess()
        if not guess:
            self._begin_round(is_plain=True)
            return None
        if read_token() != guess[0]:
            self._begin_round(is_plain=False)
            return None
        self._begin_round(is_plain=False, rows=len(guess))
        first, *later = self._passes.run(guess)
        self._ahead.extend(zip(guess[1:], later, strict=True))
        return first

    def settle(self) -> None:
        """Leave in the cache exactly the tokens that the server has given the model."""
        if lost := self._drop_the_draft():
            self._passes.run(lost)
        self._round = None

    def _after_a_draft(self, token: int) -> Logits | None:
        if token == self._ahead[0][0]:
            assert self._round is not None
            self._round.tokens += 1
            self.accepted += 1
            return self._ahead.popleft()[1]
        self._begin_round(is_plain=False)
        lost = self._drop_the_draft()
        return self._passes.run([*lost, token])[-1] if lost else None

    def _drop_the_draft(self) -> list[int]:
        count = len(self._ahead)
        self._ahead.clear()
        return self._passes.take_back(count) if count else []

    def _worthwhile_guess(self) -> list[int]:
        """Return the likely next token followed by a draft, or nothing."""
        if not self._lookup.matched or len(self._plain_seconds) < _PLAIN_STEPS_NEEDED:
            return []
        rows = self._policy.rows_for(self._lookup.matched + 1)
        guess = self._lookup.guess(min(rows, self._passes.room()))
        return guess if len(guess) > 1 else []

    def _begin_round(self, *, is_plain: bool, rows: int = 0) -> None:
        """Account for the round that has ended, and begin the next."""
        now = self._clock()
        ended = self._round
        self._round = _Round(now, is_plain, bool(ended and ended.is_plain), rows)
        if ended is None:
            return
        seconds = now - ended.began
        # A server that computes ahead shows a step's true time only among other plain ones.
        if ended.follows_a_plain_one and ended.is_plain and is_plain:
            self._plain_seconds.append(seconds)
        elif not ended.is_plain:
            cost = seconds / statistics.median(self._plain_seconds)
            self._policy.note_round(ended.rows, ended.tokens, max(cost, 1))
