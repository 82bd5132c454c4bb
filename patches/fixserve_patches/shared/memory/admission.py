"""Decides which requests run together, in which steps, and what that leaves for the caches."""

import math
import threading
from dataclasses import dataclass

from fixserve import Exchange, attached, record
from fixserve.errors import NoRoomYetError
from fixserve.records import set_bytes
from fixserve_patches.shared.memory.budget import never_fits
from fixserve_patches.shared.memory.footprint import (
    FULL_SPEED_STEP,
    GROWTH,
    SLOW_STEP,
    SMALLEST_STEP,
    Bounds,
    Footprint,
)

# A longer reply is seldom written, so it gets its room as it grows.
_USUAL_REPLY = 512
_LONGEST_REPLY = 2**24
_STEPS_BETWEEN_CHECKS = 64
# A workspace below this share of the budget is not worth a smaller step.
_SMALL_SHARE = 0.02


@dataclass(eq=False)
class Ticket:
    """A request's claim on memory.

    `reply` is the length that it is expected to write, and `cached` how much of its prompt a cache
    held, once that is known. One that `copies_prompt` saves its rows as its prefill ends.
    """

    prompt: int = 0
    reply: int = 0
    generated: int = 0
    cached: int | None = None
    copies_prompt: bool = False
    is_decoding: bool = False
    # The tokens of its prompt, on a server that needs them to tell which request has ended.
    packed_prompt: bytes = b""

    @property
    def tokens(self) -> int:
        """The length that it may reach before the next check."""
        return self.prompt + self.generated + min(self.reply, _STEPS_BETWEEN_CHECKS)

    @property
    def rows(self) -> int:
        """The rows that its cache takes for those tokens."""
        cached = self.cached or 0
        return cached + GROWTH * math.ceil((self.tokens - cached) / GROWTH)

    @property
    def unread(self) -> int:
        """The tokens of its prompt that may still have to be computed."""
        return 0 if self.is_decoding else self.prompt - (self.cached or 0)


class Admission:
    """Shares out one loaded model's memory. Requests get in by the order of their arrival."""

    def __init__(self, fix_id: str, footprint: Footprint) -> None:
        self._fix_id = fix_id
        self.footprint = footprint
        self._costs = footprint.costs
        self._room = footprint.room
        self._lock = threading.RLock()
        self._running: list[Ticket] = []
        self._waiting: list[Ticket] = []
        self._steps = 0
        self.report(0)

    @property
    def running(self) -> list[Ticket]:
        """The tickets of the requests that have got in and have not finished."""
        return list(self._running)

    def ticket_of(self, exchange: Exchange) -> Ticket:
        """Return the ticket that a request keeps over all attempts at it."""
        return attached(exchange, "ticket", Ticket)

    def enter(self, exchange: Exchange, prompt: int, reply: int) -> int:
        """Return the longest reply that fits. It raises for a request that has to wait."""
        footprint = self.footprint
        least = footprint.least(prompt + 1)
        if least > self._room.limit:
            weights = self._costs.weights
            raise never_fits(self._fix_id, prompt, least, weights, footprint.bounds.limit)
        if reply > 1:
            reply = footprint.longest_served(prompt + min(reply, _LONGEST_REPLY)) - prompt
        ticket = self.ticket_of(exchange)
        with self._lock:
            if ticket not in (*self._running, *self._waiting):
                exchange.cleanup.callback(self.leave, ticket)
                ticket.prompt = prompt
                ticket.reply = _USUAL_REPLY if reply < 0 else min(reply, _USUAL_REPLY)
                self._waiting.append(ticket)
            if not self._admit(ticket):
                record(self._fix_id, "repaired", "queued a request until memory is free")
                raise NoRoomYetError(lambda: self._admit(ticket))
        return reply

    def leave(self, ticket: Ticket) -> None:
        """End a request's claim, if it still has one."""
        with self._lock:
            for tickets in (self._running, self._waiting):
                if ticket in tickets:
                    tickets.remove(ticket)

    def step_size(self, usual: int, newest: int = 0) -> int:
        """Return the largest prefill step that has room beside `newest` bytes of cache.

        That cache gives way before a step slows down, and the budget before a step gets slow.
        """
        tickets = self.running
        step = usual
        # Each pair is how small the step may get in order to stay within so many bytes.
        bounds = (
            (FULL_SPEED_STEP, self._room.budget - newest),
            (SLOW_STEP, self._room.budget),
            (SMALLEST_STEP, self._room.limit),
        )
        for smallest, room in bounds:
            while step > smallest and self._is_too_large(tickets, step, room):
                step = max(step // 2, smallest)
        return step

    def room_for_caches(self, step: int, *, with_copies: bool = True) -> Bounds:
        """Return what the running requests leave, if they read their prompts in such steps.

        A caller that is storing one of their copies leaves those out of their claim.
        """
        tickets = self.running
        stored_now = 0 if with_copies else self._copies(tickets)
        return self._room.less(self._needed(tickets, step) - stored_now)

    def coming_copies(self) -> int:
        """Return the part of the running requests' claim that will turn into caches."""
        return self._copies(self.running)

    def has_changed(self, rows: int) -> bool:
        """Note a step of `rows` replies. Return whether the requests may need other room now.

        It raises once they no longer fit together.
        """
        if not rows:
            return False
        tickets = self.running
        ends_prefill = rows >= len(tickets) and any(ticket.unread for ticket in tickets)
        if ends_prefill:
            for ticket in tickets:
                ticket.is_decoding = True
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CHECKS:
            return ends_prefill
        for ticket in tickets:
            ticket.generated += _STEPS_BETWEEN_CHECKS
        if rows > 1 and self._needed(tickets, SMALLEST_STEP) > self._room.limit:
            raise MemoryError("these replies have outgrown the memory budget together")
        return True

    def report(self, caches: int) -> None:
        """Show in the status how much is held, with `caches` bytes of stored states."""
        running = sum(self._costs.state(ticket.rows) for ticket in self.running)
        held = self._costs.weights + running + caches
        set_bytes("memory", held=held, budget=self.footprint.bounds.budget)

    def _admit(self, ticket: Ticket) -> bool:
        """Let a request in if it is the next and fits, and return whether it is running."""
        with self._lock:
            is_next = bool(self._waiting) and self._waiting[0] is ticket
            if is_next and self._fits_beside_others(ticket):
                self._running.append(self._waiting.pop(0))
            return ticket in self._running

    def _fits_beside_others(self, ticket: Ticket) -> bool:
        """Return whether all fit with their expected replies, so that a batch is seldom split."""
        if not self._running:
            return True
        grown = [
            Ticket(prompt=each.prompt + max(each.reply, each.generated))
            for each in (*self._running, ticket)
        ]
        return self._needed(grown, SLOW_STEP) <= self._room.budget

    def _is_too_large(self, tickets: list[Ticket], step: int, room: int) -> bool:
        """Return whether this step exceeds `room`, and a smaller one would help noticeably."""
        needed = self._needed(tickets, step)
        could_be_freed = needed - self._needed(tickets, SMALLEST_STEP)
        return needed > room and could_be_freed > _SMALL_SHARE * self.footprint.bounds.budget

    def _needed(self, tickets: list[Ticket], step: int) -> int:
        """Return the bytes that these requests take together.

        Each row of a batch is as long as the longest, in its cache and in a prefill.
        """
        if not tickets:
            return 0
        batch = len(tickets) * self._costs.state(max(ticket.rows for ticket in tickets))
        reading = [ticket for ticket in tickets if ticket.unread]
        piece = min(step, max((ticket.unread for ticket in reading), default=1))
        tokens = max(ticket.tokens for ticket in tickets)
        workspace = max(len(reading), 1) * self._costs.workspace(piece, tokens)
        # A batch is copied whenever a row joins or leaves it.
        regrouping = batch if len(tickets) > 1 else 0
        return batch + max(workspace, regrouping) + self._copies(tickets)

    def _copies(self, tickets: list[Ticket]) -> int:
        copying = (ticket for ticket in tickets if ticket.copies_prompt and ticket.unread)
        return sum(self._costs.state(ticket.rows) + self._costs.checkpoint for ticket in copying)
