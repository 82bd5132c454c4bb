"""Decides which requests run together, in which steps, and what that leaves for the caches."""

import threading
from bisect import bisect_right
from dataclasses import dataclass
from typing import Protocol

from fixserve import Exchange, attached, record
from fixserve.errors import NoRoomYetError
from fixserve.events import set_bytes
from fixserve_patches.features.memory.budget import never_fits

_SMALLEST_STEP = 32
# A longer reply is seldom written, so it gets its room as it grows.
_USUAL_REPLY = 512
# A batch is copied whenever a row joins or leaves it, and whenever it grows.
_COPIES = 2
_STEPS_BETWEEN_CHECKS = 64


class Costs(Protocol):
    weights: int

    def state(self, tokens: int) -> int: ...
    def workspace(self, step: int, tokens: int) -> int: ...


@dataclass(eq=False)
class _Ticket:
    """Room for `tokens` is reserved, of which its prompt and reply have `reached` some."""

    tokens: int = 0
    reached: int = 0


class Admission:
    """For one loaded model. Requests get in by the order of their arrival."""

    def __init__(self, fix_id: str, budget: int, costs: Costs) -> None:
        self._fix_id, self.budget, self._costs = fix_id, budget, costs
        # The rest is for the buffers that MLX keeps to use again.
        self._room = budget - costs.weights - budget // 25
        self._lock = threading.RLock()
        self._running: list[_Ticket] = []
        self._waiting: list[_Ticket] = []
        self._steps = 0
        self.report(0)

    def enter(self, exchange: Exchange, prompt: int, reply: int) -> int:
        """Returns the longest reply that fits. It raises for a request that has to wait."""
        if (least := self._least(prompt + 1)) > self._room:
            raise never_fits(self._fix_id, prompt, least, self._costs.weights, self.budget)
        if reply > 1:
            lengths = range(1, min(reply, 2**24) + 1)
            reply = bisect_right(lengths, self._room, key=lambda n: self._least(prompt + n))
        ticket = attached(exchange, "ticket", _Ticket)
        with self._lock:
            if ticket not in (*self._running, *self._waiting):
                exchange.cleanup.callback(self._leave, ticket)
                ticket.tokens, ticket.reached = prompt + min(abs(reply), _USUAL_REPLY), prompt
                self._waiting.append(ticket)
            if not self._admit(ticket):
                record(self._fix_id, "repaired", "queued a request until memory is free")
                raise NoRoomYetError(lambda: self._admit(ticket))
        return reply

    def step_size(self, usual: int) -> int:
        """The largest prefill step that the running requests leave room for."""
        step = usual
        while step > _SMALLEST_STEP and self._needed([*self._running], step) > self._room:
            step = max(step // 2, _SMALLEST_STEP)
        return step

    def room_for_caches(self, usual_step: int) -> int:
        return max(self._room - self._needed([*self._running], self.step_size(usual_step)), 0)

    def has_grown(self, rows: int) -> bool:
        """After each step of `rows` replies. It raises once they no longer fit together."""
        self._steps += bool(rows)
        if not rows or self._steps % _STEPS_BETWEEN_CHECKS:
            return False
        before = self._longest(tickets := [*self._running])
        for ticket in tickets:
            ticket.reached += _STEPS_BETWEEN_CHECKS
            ticket.tokens = max(ticket.tokens, ticket.reached + _STEPS_BETWEEN_CHECKS)
        if rows > 1 and _COPIES * rows * self._costs.state(self._longest(tickets)) > self._room:
            raise MemoryError("these replies have outgrown the memory budget together")
        return self._longest(tickets) > before

    def report(self, caches: int) -> None:
        running = sum(self._costs.state(ticket.reached) for ticket in [*self._running])
        set_bytes("memory", held=self._costs.weights + running + caches, budget=self.budget)

    def _admit(self, ticket: _Ticket) -> bool:
        with self._lock:
            fits = self._needed([*self._running, ticket], _SMALLEST_STEP) <= self._room
            if self._waiting[:1] == [ticket] and (fits or not self._running):
                self._running.append(self._waiting.pop(0))
            return ticket in self._running

    def _leave(self, ticket: _Ticket) -> None:
        with self._lock:
            (self._running if ticket in self._running else self._waiting).remove(ticket)

    def _least(self, tokens: int) -> int:
        return self._costs.state(tokens) + self._costs.workspace(_SMALLEST_STEP, tokens)

    def _needed(self, tickets: list[_Ticket], step: int) -> int:
        """Each row of a batch is as long as the longest."""
        tokens = self._longest(tickets)
        step = min(step, tokens)
        return len(tickets) * (
            _COPIES * self._costs.state(tokens) + self._costs.workspace(step, tokens)
        )

    @staticmethod
    def _longest(tickets: list[_Ticket]) -> int:
        return max((ticket.tokens for ticket in tickets), default=0)
