"""The recent requests: what each reused and computed, how long it took, and why it missed.

An entry holds counts, times and positions. Its model's name is the only text of its request.
"""

import itertools
import threading
import time
from collections import OrderedDict
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypedDict

from fixserve.journal.causes import Miss, changed_by_client, lost_by_server, rewritten_by_template
from fixserve.journal.prompts import Change

KEPT = 200
_MAX_NAME_LENGTH = 200
_MAX_FIXES = 16
# So many tokens may be computed again without counting as a miss. A template's last tokens always
# are, and a cache may keep whole blocks only.
_SLACK_TOKENS = 32
# A timer that a request has set may fire long after it, and is not that request's work.
_LATE_SECONDS = 0.5


class Facts(TypedDict, total=False):
    """Holds what a server reports about a request. Times are those of `time.time`.

    `computed` tokens add up over all attempts. `read` is how far the prefill has got, and `shared`
    is the longest prefix that the prompt has in common with an earlier one. `fix` is the id of a
    fix that has acted on the request.
    """

    has_begun: bool
    began: float
    first_token: float
    prompt: int
    computed: int
    read: int
    generated: int
    shared: int
    source: Literal["memory", "checkpoint", "disk"]
    fix: str


@dataclass(eq=False)
class Entry:
    """One request in the journal.

    `change` compares it with the nearest earlier request, whose prompt had `earlier_tokens`. `run`
    tells the runs of a server apart, and `interruption` is what came between the two requests.
    """

    number: int
    api: str
    model: str
    arrived: float = field(default_factory=time.time)
    ended: float | None = None
    status: int | None = None
    facts: Facts = field(default_factory=Facts)
    fixes: list[str] = field(default_factory=list)
    change: Change | None = None
    earlier_tokens: int = 0
    run: int = 0
    interruption: str = ""

    def learn(self, facts: Facts) -> None:
        """Merge new facts into those that are known."""
        new = facts.copy()
        fix = new.pop("fix", "")
        if fix:
            self._add_fix(fix)
        if "computed" in new:
            new["computed"] += self.facts.get("computed", 0)
        if "read" in new:
            new["read"] = max(new["read"], self.facts.get("read", 0))
        # The times are those of the first attempt.
        if "began" in self.facts:
            new.pop("began", None)
        if "first_token" in self.facts:
            new.pop("first_token", None)
        self.facts.update(new)

    def _add_fix(self, fix: str) -> None:
        is_late = self.ended is not None and time.time() > self.ended + _LATE_SECONDS
        if not is_late and fix not in self.fixes and len(self.fixes) < _MAX_FIXES:
            self.fixes = [*self.fixes, fix]  # a new list, since a status may hold the old one

    @property
    def reused(self) -> int | None:
        """The number of prompt tokens that came from a cache, or None if that is not known."""
        if "prompt" not in self.facts or "computed" not in self.facts:
            return None
        return max(self.facts["prompt"] - self.facts["computed"], 0)

    @property
    def miss(self) -> Miss | None:
        """Return why the request reused less than it could have, or None if no loss is known."""
        change = self.change
        reused = self.reused
        if change is None or reused is None:
            return None
        if change.kind == "new":
            is_cold = reused <= _SLACK_TOKENS < self.facts["computed"]
            return changed_by_client(change, reused) if is_cold else None
        possible = min(self.earlier_tokens, self.facts["prompt"])
        if reused >= possible - _SLACK_TOKENS:
            return None
        if change.kind != "none":
            return changed_by_client(change, reused)
        shared = min(self.facts.get("shared", possible), possible)
        if shared < possible - _SLACK_TOKENS and not self.interruption:
            return rewritten_by_template(change, shared)
        return lost_by_server(self.interruption, reused)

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
            "time": self.arrived,
            "state": self._state(),
            "status": self.status,
            "prompt_tokens": facts.get("prompt"),
            "read_tokens": facts.get("prompt") if first_token else facts.get("read"),
            "reused_tokens": self.reused,
            "computed_tokens": facts.get("computed"),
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


class Journal:
    """Holds all requests that run or wait, and the last `KEPT` that have ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._running: dict[int, Entry] = {}
        self._ended: OrderedDict[int, Entry] = OrderedDict()

    def begin(self, api: str, model: object, number: int = 0) -> Entry:
        """Add an entry for a request. A gateway gives the `number` that it has chosen."""
        name = model[:_MAX_NAME_LENGTH] if isinstance(model, str) else ""
        entry = Entry(number or next(self._numbers), api, name)
        with self._lock:
            self._running[entry.number] = entry
        return entry

    def end(self, entry: Entry, status: int | None) -> None:
        """Mark a request as ended. A `status` of None means that its client has left."""
        entry.ended = time.time()
        entry.status = status
        with self._lock:
            self._ended[entry.number] = self._running.pop(entry.number)
            if len(self._ended) > KEPT:
                self._ended.popitem(last=False)

    def learn(self, number: int, facts: Facts) -> None:
        with self._lock:
            if entry := self._running.get(number) or self._ended.get(number):
                entry.learn(facts)

    def running(self) -> list[Entry]:
        with self._lock:
            return list(self._running.values())

    def shown(self) -> dict[str, Any]:
        """Return the status's requests: those that run, oldest first, and others, newest first."""
        with self._lock:
            running = list(self._running.values())
            ended = list(reversed(self._ended.values()))
        return {
            "running": [entry.shown() for entry in running[:KEPT]],
            "running_count": len(running),
            "recent": [entry.shown() for entry in ended],
        }


JOURNAL = Journal()
