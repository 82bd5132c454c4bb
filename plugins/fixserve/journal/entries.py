"""The recent requests: what each reused and computed, how long it took, and why it missed.

An entry holds counts, times and positions. Its model's name is the only text of its request.
"""

import itertools
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from fixserve.journal.causes import ALLOWANCE, Change, Miss, lost, rewritten

KEPT = 200
_LONGEST_NAME = 200
_MOST_FIXES = 16
# A timer that a request has set may fire long after it, and is not that request's work.
_LATE_SECONDS = 0.5


class Facts(TypedDict, total=False):
    """What a server learns of a request. Times are those of `time.time`.

    `computed` adds up, over all attempts. `read` is how far the prompt has got. `shared` is the
    longest start that its tokens have in common with an earlier prompt. `fix` has acted on it.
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
    """`change` sets it against the nearest earlier request, whose prompt had `earlier` tokens.

    `run` tells the runs of a server apart, and `interruption` is what came between the two.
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
    earlier: int = 0
    run: int = 0
    interruption: str = ""

    def learn(self, facts: Facts) -> None:
        own, known = facts.copy(), self.facts
        is_late = self.ended is not None and time.time() > self.ended + _LATE_SECONDS
        if (fix := own.pop("fix", "")) and not is_late:
            self.fixes = [*dict.fromkeys([*self.fixes, fix])][:_MOST_FIXES]
        if "computed" in own:
            own["computed"] += known.get("computed", 0)
        if "read" in own:
            own["read"] = max(own["read"], known.get("read", 0))
        if "began" in known:  # of the first attempt
            own.pop("began", None)
        if "first_token" in known:
            own.pop("first_token", None)
        known.update(own)

    @property
    def reused(self) -> int | None:
        if "prompt" not in self.facts or "computed" not in self.facts:
            return None
        return max(self.facts["prompt"] - self.facts["computed"], 0)

    @property
    def miss(self) -> Miss | None:
        """None if it has reused all that it could have, as far as is known."""
        if (change := self.change) is None or (reused := self.reused) is None:
            return None
        if change.kind == "new":
            is_cold = reused <= ALLOWANCE < self.facts["computed"]
            return Miss(change.kind, change.words, token=reused) if is_cold else None
        possible = min(self.earlier, self.facts["prompt"])
        if reused >= possible - ALLOWANCE:
            return None
        shared = min(self.facts.get("shared", possible), possible)
        if change.kind != "none":
            return Miss(change.kind, change.words, change.turn, change.character, reused)
        if shared < possible - ALLOWANCE and not self.interruption:
            return rewritten(change, shared)
        return lost(self.interruption, reused)

    def shown(self) -> dict[str, Any]:
        facts, miss = self.facts, self.miss
        began, first = facts.get("began"), facts.get("first_token")
        is_read = first or facts.get("read", 0) >= facts.get("prompt", 1)
        has_begun = began or facts.get("has_begun")
        state = "generating" if is_read else "reading" if has_begun else "waiting"
        writing = self.ended - first if self.ended and first else 0
        generated = facts.get("generated")
        return {
            **{"number": self.number, "api": self.api, "model": self.model, "time": self.arrived},
            "state": "done" if self.ended else state,
            "status": self.status,
            "prompt_tokens": facts.get("prompt"),
            "read_tokens": facts.get("prompt" if first else "read"),
            "reused_tokens": self.reused,
            "computed_tokens": facts.get("computed"),
            "generated_tokens": generated,
            "source": facts.get("source", "memory") if self.reused else None,
            "queued_seconds": self._after(began or self.ended or time.time()),
            "first_token_seconds": first and self._after(first),
            "seconds": self._after(self.ended or time.time()),
            "tokens_per_second": (
                round((generated - 1) / writing, 1) if generated and writing > 0 else None
            ),
            "fixes": self.fixes,
            "miss": miss and vars(miss),
        }

    def _after(self, moment: float) -> float:
        return round(max(moment - self.arrived, 0), 4)


class Journal:
    """All requests that run or wait, and the last `KEPT` that have ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._running: dict[int, Entry] = {}
        self._ended: OrderedDict[int, Entry] = OrderedDict()

    def begin(self, api: str, model: object, number: int = 0) -> Entry:
        name = model[:_LONGEST_NAME] if isinstance(model, str) else ""
        entry = Entry(number or next(self._numbers), api, name)
        with self._lock:
            self._running[entry.number] = entry
        return entry

    def end(self, entry: Entry, status: int | None) -> None:
        """With no `status` its client has left."""
        entry.ended, entry.status = time.time(), status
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
            return [*self._running.values()]

    def shown(self) -> dict[str, Any]:
        """The oldest of those that run, and the latest first of the others."""
        with self._lock:
            running, ended = [*self._running.values()], [*reversed(self._ended.values())]
        return {
            "running": [entry.shown() for entry in running[:KEPT]],
            "running_count": len(running),
            "recent": [entry.shown() for entry in ended],
        }


JOURNAL = Journal()
