"""Requests that each fit the context all complete, however many arrive together."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from fixserve import Chunk, record, refusal
from fixserve.gateway.backend import ChildClient, Layer, off_loop
from fixserve.gateway.call import Call, Head, InterruptedCallError, Relay, Sink
from fixserve.protocol.events import Finish
from fixserve.records import log_failure
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import instance_of, setup_of
from fixserve_patches.llama_server.adapter.prompts import choices_of, upper_bound, whole_prompt_of
from fixserve_patches.llama_server.adapter.setup import Setup
from fixserve_patches.llama_server.fixes.graceful_decode.kv_pool import SHORT_REPLY, Claim, Pool

_OVERFLOW = "Context size has been exceeded"
_USES_THE_CACHE = ("embedding", "rerank", "audio")
_ALONE, _FLOOR = "kv alone", "kv floor"


@dataclass(eq=False)
class _Entry:
    call: Call
    claim: Claim
    counted: bool = False
    counting: "asyncio.Future[None] | None" = None
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    task: "asyncio.Future[None] | None" = None


class _Watch(Sink):
    def __init__(
        self, onward: Sink, entry: _Entry, fix_id: str, on_token: Callable[[], None]
    ) -> None:
        super().__init__(onward)
        self._call, self._notes, self._claim = entry.call, entry.call.state.notes, entry.claim
        self._fix_id = fix_id
        self._on_token = on_token

    async def whole(self, head: Head, data: bytes) -> None:
        self._check_overflow(chunk := self._call.chunk(data))
        cap = _cut_at(self._claim)
        # A reply that was cut in a tool call may come as an error.
        if cap and (head.status == 500 or await self._has_reached(cap, chunk)):
            self._notes[_FLOOR] = 4 * cap
            record(self._fix_id, "retried", f"a reply outgrew its share of {cap} tokens")
            raise InterruptedCallError("the KV cache was too full")
        await self.onward.whole(head, data)

    async def _has_reached(self, cap: int, chunk: Chunk) -> bool:
        if self._claim.slots > 1:  # the counts are of one choice only
            said = await off_loop(chunk.is_large, lambda: chunk.content)
            return any(isinstance(end, Finish) and end.reason == "length" for end in said)
        usage = await off_loop(chunk.is_large, lambda: chunk.usage)
        return usage is not None and (usage.generated or 0) >= cap

    async def event(self, data: bytes) -> None:
        self._check_overflow(self._call.chunk(data))
        await self.onward.event(data)
        self._on_token()

    def _check_overflow(self, chunk: Chunk) -> None:
        if (error := chunk.error) and error.message.startswith(_OVERFLOW) and not self._claim.alone:
            self._notes[_ALONE] = True
            record(self._fix_id, "retried", "a request alone, after the KV cache overflowed")
            raise InterruptedCallError("the KV cache overflowed")


class KvGuard(Layer):
    per_attempt = True

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        self._of_models: dict[str | None, _Admission] = {}

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        if call.route not in DIALECTS and not any(name in call.route for name in _USES_THE_CACHE):
            await onward(call, sink)
            return
        if (name := (await instance_of(self.link, call)).name) not in self._of_models:
            self._of_models[name] = _Admission(self.link, self.fix_id)
        await self._of_models[name].relay(call, sink, onward)


class _Admission(Layer):
    """To the pool of one model."""

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        self._pool = Pool(0, 1)
        self._entries: dict[Claim, _Entry] = {}
        self._changed = asyncio.Event()
        self._admitting = asyncio.ensure_future(self._keep_admitting())

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        setup = await setup_of(self.link, call)
        if setup.draft and call.route in DIALECTS:
            call = await self._clear_of_the_end(call, setup)
        if not setup.pool or (call.route not in DIALECTS and not self._entries):
            await onward(call, sink)
            return
        if not self._entries:
            self._pool = Pool(setup.pool, setup.slots)
        entry = _Entry(call, self._claim(call, setup))
        claim, self._entries[entry.claim] = entry.claim, entry
        try:
            first = len(self._entries) == len(self._pool.running) + 1
            safe = not self._pool.running or self._pool.can_never_overflow(claim)
            if not (first and safe and self._pool.admit(claim)):
                self._changed.set()
                await entry.admitted.wait()
            await self._run(entry, sink, onward)
        finally:
            if entry.counting is not None:
                entry.counting.cancel()
            del self._entries[claim]
            self._release(claim)

    async def _clear_of_the_end(self, call: Call, setup: Setup) -> Call:
        dialect = DIALECTS[call.route]
        limit = _limit(call, setup)
        if not setup.context or upper_bound(call, setup) + limit + setup.draft < setup.context:
            return call
        prompt = await whole_prompt_of(self.link, call)
        room = setup.context - prompt.size - setup.draft - 1
        if not prompt.exact or setup.shifts_context or limit <= room:
            return call
        if room < 1:
            message = (
                f"The prompt has {prompt.size} tokens and the draft needs {setup.draft} more, but "
                f"the context holds {setup.context}. Shorten the prompt, or raise --ctx-size."
            )
            param = "messages" if dialect.is_chat else "prompt"
            raise refusal(self.fix_id, param, message, code="context_length_exceeded")
        return call.with_body(dialect.limited(call.body, room))

    def _claim(self, call: Call, setup: Setup) -> Claim:
        limit, notes = _limit(call, setup), call.state.notes
        streams = call.request.streams
        short = limit <= SHORT_REPLY and limit < setup.context
        # With a draft, an overflow aborts the server. Without, it costs a second attempt.
        hopeful = not setup.draft
        # Closing its connection does not stop a stream that outlives its client.
        can_pause = not self.backend.outlives_client(call)
        # With response_fields, a reply may not show that a cap has cut it.
        can_be_held_in = can_pause if streams else "response_fields" not in call.body
        return Claim(
            call.state.number,
            min(upper_bound(call, setup), setup.context),
            limit,
            streams,
            draft=setup.draft,
            slots=min(choices_of(call.body), setup.slots),
            whole=short or not (hopeful or can_be_held_in),
            can_pause=can_pause,
            hopeful=hopeful,
            alone=notes.get(_ALONE, False),
            floor=notes.get(_FLOOR, 0),
        )

    async def _run(self, entry: _Entry, sink: Sink, onward: Relay) -> None:
        call, claim = entry.call, entry.claim
        if (cap := _cut_at(claim)) is not None:
            call = call.with_body(DIALECTS[call.route].limited(call.body, cap))
        watch = _Watch(sink, entry, self.fix_id, lambda: self._advance(claim))
        if not claim.streams:  # nothing pauses it
            await onward(call, watch)
            return
        entry.task = task = asyncio.ensure_future(onward(call, watch))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled() and claim not in self._pool.running:
            raise InterruptedCallError("it was paused for lack of KV cache")
        task.result()

    def _advance(self, claim: Claim) -> None:
        if claim not in self._pool.running or (paused := self._pool.advance(claim)) is None:
            return
        entry = self._entries[paused]
        if not all(self._entries[running].counted for running in self._pool.running):
            self._changed.set()  # the estimates are generous
        elif entry.task is not None:
            record(self.fix_id, "retried", "paused a stream until the KV cache has room")
            entry.call.state.notes[_FLOOR] = int(paused.generated) + 2 * self._pool.margin
            entry.task.cancel()
            self._release(paused)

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
        """Where an estimate is not enough, a prompt is counted while the others go on."""
        running = self._pool.running
        if len(self._entries) > 1:
            for claim in running:
                self._have_counted(claim)
        # A cap is a share of what is free, so it needs true counts.
        is_known = all(self._entries[claim].counted for claim in running)
        waiting = (
            claim
            for claim in self._waiting()
            if claim.hopeful or not running or (self._have_counted(claim) and is_known)
        )
        for claim, is_in in self._pool.admit_in_turn(waiting):
            if is_in:
                self._entries[claim].admitted.set()
            else:
                self._have_counted(claim)

    def _waiting(self) -> list[Claim]:
        waiting = (claim for claim in self._entries if claim not in self._pool.running)
        fresh = (claim for claim in waiting if self._entries[claim].task is None)
        return sorted(fresh, key=lambda claim: claim.number)

    def _have_counted(self, claim: Claim) -> bool:
        """Whether its prompt has been counted. If not, that is begun."""
        entry = self._entries[claim]
        entry.counting = entry.counting or asyncio.ensure_future(self._count(entry))
        return entry.counted

    async def _count(self, entry: _Entry) -> None:
        try:
            claim, setup = entry.claim, await setup_of(self.link, entry.call)
            if entry.call.route in DIALECTS:
                claim.prompt = (await whole_prompt_of(self.link, entry.call, blame=False)).size
            if claim.prompt >= setup.context:  # the server refuses it at once, or it is a guess
                claim.prompt = 0 if claim.hopeful else setup.context
            claim.limit = min(claim.limit, setup.context - claim.prompt)
        except Exception as error:
            log_failure("counting a prompt", error)
        entry.counted = True
        self._changed.set()

    async def _observe(self) -> None:
        """Find out how far the requests have got that send no events."""
        unseen, waiting = [claim for claim in self._pool.running if claim.unseen], self._waiting()
        if not (unseen and waiting) or self._pool.can_never_overflow(*waiting[: self._pool.slots]):
            return
        call = self._entries[unseen[0]].call
        slots = await (await instance_of(self.link, call)).look(self.link, "/slots", call.headers)
        if not isinstance(slots, list):
            for claim in unseen:
                claim.whole = not claim.hopeful
            return
        busy = (slot.get("next_token") or [{}] for slot in slots if slot.get("is_processing"))
        # The oldest has got furthest. Taking the highest counts for them errs on the safe side.
        counts = sorted((state[0].get("n_decoded", 0) for state in busy), reverse=True)
        for claim, count in zip(unseen, counts, strict=False):
            claim.generated = count


def _cut_at(claim: Claim) -> int | None:
    """Its share of the pool, if that is less than it asks for."""
    return claim.cap if claim.cap is not None and claim.cap < claim.limit else None


def _limit(call: Call, setup: Setup) -> int:
    if call.route not in DIALECTS:
        return 0
    own = DIALECTS[call.route].limit(call.body)
    return next(limit for limit in (own, setup.token_limit, setup.context) if limit is not None)
