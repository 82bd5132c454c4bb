"""Lets requests into the KV cache of one model, and counts their prompts where that is needed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import StoppableReader
from fixserve.records import log_failure
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import instance_of, setup_of
from fixserve_patches.llama_server.adapter.prompts import whole_prompt_of
from fixserve_patches.llama_server.adapter.setup import Setup
from fixserve_patches.llama_server.fixes.graceful_decode.kv_pool import Claim, Pool


@dataclass(eq=False)
class Entry:
    """A request that waits or runs. Once it runs, stopping its `reader` pauses it."""

    request: GatewayRequest
    claim: Claim
    is_counted: bool = False
    counting: "asyncio.Future[None] | None" = None
    is_admitted: asyncio.Event = field(default_factory=asyncio.Event)
    reader: StoppableReader | None = None


class KvAdmission:
    """The queue in front of one model's pool."""

    def __init__(self, child: ChildClient) -> None:
        self._child = child
        self._pool = Pool(0, 1)
        self._entries: dict[Claim, Entry] = {}
        self._changed = asyncio.Event()
        self._admitting = asyncio.ensure_future(self._keep_admitting())

    @property
    def is_empty(self) -> bool:
        """Return whether no request waits or runs."""
        return not self._entries

    @asynccontextmanager
    async def admitted(
        self, request: GatewayRequest, claim: Claim, setup: Setup
    ) -> AsyncIterator[Entry]:
        """Wait until the pool has room for a claim, and hold that room."""
        if self.is_empty:
            self._pool = Pool(setup.pool, setup.slots)
        entry = Entry(request, claim)
        self._entries[claim] = entry
        try:
            is_first = len(self._entries) == len(self._pool.running) + 1
            is_safe = not self._pool.running or self._pool.can_never_overflow(claim)
            if not (is_first and is_safe and self._pool.admit(claim)):
                self._changed.set()
                await entry.is_admitted.wait()
            yield entry
        finally:
            if entry.counting is not None:
                entry.counting.cancel()
            del self._entries[claim]
            self._release(claim)

    def note_token(self, claim: Claim) -> None:
        """Count a token of a stream, and pause the youngest one if the pool runs out."""
        if claim not in self._pool.running:
            return
        paused = self._pool.advance(claim)
        if paused is None:
            return
        if not all(self._entries[running].is_counted for running in self._pool.running):
            self._changed.set()  # the estimates are generous
        elif reader := self._entries[paused].reader:
            reader.stop()
            self._release(paused)

    def floor_after_a_pause(self, claim: Claim) -> int:
        """Return the tokens that a paused stream must have room for before it goes on."""
        return int(claim.generated) + 2 * self._pool.margin

    def _release(self, claim: Claim) -> None:
        if claim in self._pool.running:
            self._pool.running.remove(claim)
        if self._entries:
            self._changed.set()

    async def _keep_admitting(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                await self._observe()
            except Exception as error:  # or nobody would be admitted again
                log_failure("measuring the KV cache", error)
            self._admit()

    def _admit(self) -> None:
        """Let in those that fit. Where an estimate is not enough, a prompt is counted meanwhile."""
        running = self._pool.running
        if len(self._entries) > 1:
            for claim in running:
                self._have_counted(claim)
        # A cap is a share of what is free, so it needs true counts.
        is_known = all(self._entries[claim].is_counted for claim in running)
        waiting = (
            claim
            for claim in self._waiting()
            if claim.hopeful or not running or (self._have_counted(claim) and is_known)
        )
        for claim, is_in in self._pool.admit_in_turn(waiting):
            if is_in:
                self._entries[claim].is_admitted.set()
            else:
                self._have_counted(claim)

    def _waiting(self) -> list[Claim]:
        """Return the claims that have not yet run, oldest first."""
        waiting = (
            claim
            for claim, entry in self._entries.items()
            if claim not in self._pool.running and entry.reader is None
        )
        return sorted(waiting, key=lambda claim: claim.number)

    def _have_counted(self, claim: Claim) -> bool:
        """Return whether a claim's prompt has been counted. If not, begin that."""
        entry = self._entries[claim]
        entry.counting = entry.counting or asyncio.ensure_future(self._count(entry))
        return entry.is_counted

    async def _count(self, entry: Entry) -> None:
        claim = entry.claim
        try:
            setup = await setup_of(self._child, entry.request)
            if entry.request.route in DIALECTS:
                claim.prompt = (await whole_prompt_of(self._child, entry.request, blame=False)).size
            if claim.prompt >= setup.context:  # the server refuses it at once, or it is a guess
                claim.prompt = 0 if claim.hopeful else setup.context
            claim.limit = min(claim.limit, setup.context - claim.prompt)
        except Exception as error:
            log_failure("counting a prompt", error)
        entry.is_counted = True
        self._changed.set()

    async def _observe(self) -> None:
        """Find out how far the requests have got that send no events."""
        unseen = [claim for claim in self._pool.running if claim.unseen]
        waiting = self._waiting()
        if not (unseen and waiting) or self._pool.can_never_overflow(*waiting[: self._pool.slots]):
            return
        request = self._entries[unseen[0]].request
        instance = await instance_of(self._child, request)
        slots = await instance.look(self._child, "/slots", request.headers)
        if not isinstance(slots, list):
            for claim in unseen:
                claim.whole = not claim.hopeful
            return
        busy = (slot.get("next_token") or [{}] for slot in slots if slot.get("is_processing"))
        # The oldest has got furthest. Taking the highest counts for them errs on the safe side.
        counts = sorted((state[0].get("n_decoded", 0) for state in busy), reverse=True)
        for claim, count in zip(unseen, counts, strict=False):
            claim.generated = count
