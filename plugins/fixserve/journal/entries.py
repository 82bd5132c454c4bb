"""Keeps the requests that run or wait, and the recent ones that have ended."""

import itertools
import threading
import time
from collections import OrderedDict
from typing import Any

from fixserve.journal.entry import Entry
from fixserve.journal.facts import Facts
from fixserve.journal.failures import Failure
from fixserve.journal.savings import Savings

KEPT = 200
# A stranger without the key can add these, so they must not push all others out.
KEPT_REFUSALS = 50
_MAX_NAME_LENGTH = 200


class Journal:
    """Holds all requests that run or wait, and the last `KEPT` that have ended."""

    def __init__(self) -> None:
        # The garbage collector may close a reply, which reports its end, while this is held.
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._running: dict[int, Entry] = {}
        self._ended: OrderedDict[int, Entry] = OrderedDict()
        self._refusals: list[int] = []
        self._savings = Savings()

    def next_number(self) -> int:
        """Return a number that no other request has."""
        return next(self._numbers)

    def begin(self, api: str, model: object, number: int = 0) -> Entry:
        """Add an entry for a request, which may have taken its `number` before."""
        name = model[:_MAX_NAME_LENGTH] if isinstance(model, str) else ""
        entry = Entry(number or self.next_number(), api[:_MAX_NAME_LENGTH], name)
        with self._lock:
            self._running[entry.number] = entry
        return entry

    def end(self, entry: Entry, status: int | None) -> None:
        """Mark a request as ended. A `status` of None means that its client has left."""
        entry.ended = time.time()
        entry.status = status
        with self._lock:
            self._keep(self._running.pop(entry.number))
            self._count_savings(entry)

    def add_refusal(self, api: str, status: int, failure: Failure) -> None:
        """Add a failed request that has no entry, such as one with a wrong key or path."""
        api = api[:_MAX_NAME_LENGTH]
        now = time.time()
        with self._lock:
            last = next(reversed(self._ended.values()), None)
            is_a_refusal = last is not None and [last.number] == self._refusals[-1:]
            if last and is_a_refusal and (last.api, last.failure) == (api, failure):
                last.times += 1
                last.arrived = now
                last.ended = now
                return
            entry = Entry(self.next_number(), api, "", now, now, status, failure)
            self._refusals.append(entry.number)
            if len(self._refusals) > KEPT_REFUSALS:
                self._ended.pop(self._refusals.pop(0), None)
            self._keep(entry)

    def _keep(self, entry: Entry) -> None:
        self._ended[entry.number] = entry
        if len(self._ended) > KEPT:
            self._ended.popitem(last=False)

    def _count_savings(self, entry: Entry) -> None:
        facts = entry.facts
        if entry.saved:
            self._savings.add(facts.get("source", "memory"), entry.saved)
        is_timed = "began" in facts and "first_token" in facts and not entry.retried_after
        if is_timed and facts.get("source") != "disk":
            seconds = facts["first_token"] - facts["began"]
            self._savings.note_prefill(entry.computed or 0, seconds)

    def learn(self, number: int, facts: Facts) -> None:
        with self._lock:
            if entry := self._running.get(number) or self._ended.get(number):
                entry.learn(facts)

    def entry_of(self, number: int) -> Entry | None:
        """Return the entry of a request that runs or waits, if it has one."""
        return self._running.get(number)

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

    def savings(self) -> dict[str, Any]:
        """Return the status's entry for the prefill that the fixes have saved."""
        with self._lock:
            return self._savings.shown()


JOURNAL = Journal()
