"""One request in the journal: what it reused and computed, how long it took, and why it missed.

An entry holds counts, times and positions. Of its request's text, it has only the route and the
model's name.
"""

import time
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from fixserve.journal.causes import Miss, changed_by_client, not_reused, rewritten_by_template
from fixserve.journal.facts import SLACK_TOKENS, Facts
from fixserve.journal.failures import Failure
from fixserve.journal.prompts import Change

_MAX_FIXES = 16
_MAX_RETRIES = 32
# A timer that a request has set may fire long after it, and is not that request's work.
_LATE_SECONDS = 0.5
_OF_AN_ATTEMPT = ("cached", "computed", "read", "source", "saved", "loss")
_OF_THE_PROMPT = ("prompt", *_OF_AN_ATTEMPT)
_OF_THE_FIRST_ATTEMPT = ("began", "first_token")
_ADDING_UP = ("computed", "saved", "generated")


class Run(NamedTuple):
    """Tells one run of a server from another."""

    restarts: int = 0
    sleeps: int = 0


@dataclass(frozen=True)
class Earlier:
    """Describes the nearest earlier request, and what lies between it and a later one."""

    tokens: int | None
    # This names a known cause that has emptied the cache since, or is empty.
    interruption: str = ""
    is_of_another_day: bool = False
    had_finished: bool = True
    is_followed_by_others: bool = False


@dataclass(eq=False)
class Entry:
    """One request. `model` is the client's name for it, and `change` compares it with `earlier`.

    `retried_after` says what has ended each attempt but the last. A request that never reached a
    model stands for as many `times` as it came in a row.
    """

    number: int
    api: str
    model: str
    arrived: float = field(default_factory=time.time)
    ended: float | None = None
    status: int | None = None
    failure: Failure | None = None
    facts: Facts = field(default_factory=Facts)
    fixes: list[str] = field(default_factory=list)
    retried_after: list[str] = field(default_factory=list)
    change: Change | None = None
    earlier: Earlier | None = None
    run: Run = field(default_factory=Run)
    times: int = 1

    def learn(self, facts: Facts) -> None:
        """Merge new facts into those that are known."""
        known: Any = self.facts
        new: dict[str, Any] = dict(facts)
        if fix := new.pop("fix", ""):
            self._add_fix(fix)
        starts_over = new.pop("starts_over", False)
        if "generated" in known:  # a further choice
            new = {name: value for name, value in new.items() if name not in _OF_THE_PROMPT}
        elif starts_over:
            for name in _OF_AN_ATTEMPT:
                known.pop(name, None)
        for name, value in new.items():
            if name in _ADDING_UP:
                known[name] = known.get(name, 0) + value
            elif name == "read":
                known[name] = max(known.get(name, 0), value)
            elif not (name in _OF_THE_FIRST_ATTEMPT and name in known):
                known[name] = value

    def explain_loss(self, facts: Facts) -> None:
        """Add what was found out about a miss after the request had ended."""
        self.facts.update(facts)

    def note_retry(self, cause: str) -> None:
        """Note that the request is sent again, and why."""
        self.retried_after = [*self.retried_after, cause][-_MAX_RETRIES:]
        self.learn({"starts_over": True})

    def _add_fix(self, fix: str) -> None:
        is_late = self.ended is not None and time.time() > self.ended + _LATE_SECONDS
        if not is_late and fix not in self.fixes and len(self.fixes) < _MAX_FIXES:
            self.fixes = [*self.fixes, fix]  # a new list, since a status may hold the old one

    @property
    def reused(self) -> int | None:
        """The number of prompt tokens that came from a cache, or None if that is not known."""
        facts = self.facts
        if "cached" in facts:
            return facts["cached"]
        if "prompt" not in facts or "computed" not in facts:
            return None
        return max(self._tokens_read() - facts["computed"], 0)

    @property
    def computed(self) -> int | None:
        """The number of prompt tokens that the model has read so far, or None if not known."""
        if "cached" in self.facts:
            return max(self._tokens_read() - self.facts["cached"], 0)
        return self.facts.get("computed")

    def _tokens_read(self) -> int:
        """Return how far the prefill has got."""
        facts = self.facts
        prompt = facts.get("prompt", 0)
        is_over = "first_token" in facts or bool(facts.get("generated"))
        return prompt if is_over else facts.get("read", prompt)

    @property
    def saved(self) -> int:
        """The number of those tokens that it owes to a fix."""
        return min(self.facts.get("saved", 0), self.reused or 0)

    @property
    def miss(self) -> Miss | None:
        """Return why the request reused less than it could have, or None if no loss is known."""
        change = self.change
        earlier = self.earlier
        reused = self.reused
        if change is None or reused is None or "prompt" not in self.facts:
            return None
        if earlier is None or change.kind == "new":
            is_cold = reused <= SLACK_TOKENS < self.facts["prompt"] - reused
            return changed_by_client(change, reused) if is_cold else None
        possible = min(earlier.tokens or self.facts["prompt"], self.facts["prompt"])
        if reused >= possible - SLACK_TOKENS:
            return None
        if change.kind != "none":
            return changed_by_client(change, reused)
        if earlier.interruption:
            return not_reused(earlier.interruption, reused)
        if earlier.is_of_another_day and self.facts.get("prints_date"):
            return not_reused("date", reused)
        shared = self.facts.get("shared", possible)
        if earlier.tokens and shared < possible - SLACK_TOKENS:
            return rewritten_by_template(change, shared)
        if not earlier.had_finished:
            return not_reused("unfinished", reused)
        return not_reused(self.facts.get("loss", "unknown"), reused)

    def shown(self) -> dict[str, Any]:
        """Return the entry as the status shows it."""
        facts = self.facts
        miss = self.miss
        first_token = facts.get("first_token")
        end = self.ended or time.time()
        return {
            "number": self.number,
            "api": self.api,
            "model": self.model,
            "served_by": facts.get("model"),
            "time": self.arrived,
            "state": self._state(),
            "status": self.status,
            "error": asdict(self.failure) if self.failure and self.ended else None,
            "times": self.times,
            "retried_after": self.retried_after,
            "prompt_tokens": facts.get("prompt"),
            "read_tokens": facts.get("prompt") if first_token else facts.get("read"),
            "reused_tokens": self.reused,
            "saved_tokens": self.saved,
            "computed_tokens": self.computed,
            "generated_tokens": facts.get("generated"),
            "source": facts.get("source", "memory") if self.reused else None,
            "queued_seconds": self._seconds_until(facts.get("began") or end),
            "first_token_seconds": self._seconds_until(first_token) if first_token else None,
            "seconds": self._seconds_until(end),
            "tokens_per_second": self._tokens_per_second(),
            "fixes": self.fixes,
            "miss": asdict(miss) if miss else None,
        }

    def _state(self) -> str:
        facts = self.facts
        if self.ended:
            return "done"
        if facts.get("first_token") or facts.get("read", 0) >= facts.get("prompt", 1):
            return "generating"
        if facts.get("began") or facts.get("has_begun"):
            return "reading"
        return "waiting"

    def _tokens_per_second(self) -> float | None:
        first_token = self.facts.get("first_token")
        generated = self.facts.get("generated")
        if not (generated and first_token and self.ended and self.ended > first_token):
            return None
        return round((generated - 1) / (self.ended - first_token), 1)

    def _seconds_until(self, moment: float) -> float:
        return round(max(moment - self.arrived, 0), 4)
