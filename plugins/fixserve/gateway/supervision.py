"""Has a dead child restarted, and finds out which request killed it."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fixserve.errors import ApiError
from fixserve.events import record
from fixserve.gateway.backend import Layer
from fixserve.gateway.exchange import Call, Relay, Sink
from fixserve.gateway.link import ChildDiedError, Link
from fixserve.gateway.stall import StallWatch

_STRIKES = 2
_REPEATS = 20
_REMEMBERED = 10_000


@dataclass
class _Record:
    """`died_at` is how many events had come at the last death, and at `repeats` in a row."""

    died_at: int | None = None
    repeats: int = 0
    suspect: bool = False
    strikes: int = 0


class _Counter(Sink):
    events = 0

    async def event(self, data: bytes) -> None:
        self.events += 1
        await self.onward.event(data)


class _Turnstile:
    """Lets requests in, oldest first. One that must run alone has the child to itself."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[bool, asyncio.Event]] = {}
        self._inside: dict[int, bool] = {}

    @asynccontextmanager
    async def entered(self, number: int, *, alone: bool) -> AsyncIterator[None]:
        let_in = asyncio.Event()
        self._waiting[number] = (alone, let_in)
        try:
            self._admit()
            await let_in.wait()
            yield
        finally:
            self._waiting.pop(number, None)
            self._inside.pop(number, None)
            # Later, so that a request which is about to try again keeps its place.
            asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        for number in sorted(self._waiting):
            alone, let_in = self._waiting[number]
            if self._inside and (alone or any(self._inside.values())):
                return
            del self._waiting[number]
            self._inside[number] = alone
            let_in.set()


class Supervision(Layer):
    per_attempt = True

    def __init__(self, link: Link, fix_id: str) -> None:
        super().__init__(link, fix_id)
        link.keeper.supervisor = fix_id
        self._records: OrderedDict[bytes, _Record] = OrderedDict()
        self._turnstile = _Turnstile()
        self._watch = StallWatch(link)
        self._watching = asyncio.ensure_future(self._watch.run())

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        errand, counter = call.errand, _Counter(sink)
        self._watch.headers = call.headers
        self._refuse_if_guilty(call)
        alone = self._records.get(errand.fingerprint, _Record()).suspect
        async with self._turnstile.entered(errand.number, alone=alone):
            self._refuse_if_guilty(call)  # a twin may have been found guilty in the meantime
            try:
                await onward(call, counter)
            except ChildDiedError as death:
                if errand.number in death.child.last_worked_on:
                    self._note_death(call, death, counter.events)
                self._refuse_if_guilty(call)
                raise
        self._records.pop(errand.fingerprint, None)

    def _note_death(self, call: Call, death: ChildDiedError, events: int) -> None:
        known = self._records.setdefault(call.errand.fingerprint, _Record())
        alone = len(death.child.last_worked_on) == 1
        known.repeats = known.repeats + 1 if known.died_at == events else 1
        known.died_at = events
        # A kill from outside is nobody's fault, unless it keeps coming at the same point.
        known.suspect |= not death.child.killed_from_outside or known.repeats > _REPEATS // 2
        known.strikes += alone and not death.child.killed_from_outside
        if alone and known.repeats >= _REPEATS:
            del self._records[call.errand.fingerprint]
            record(self.fix_id, "refused", "a request during which the server is always killed")
            message = f"The server was killed {_REPEATS} times at the same point of this request."
            raise ApiError(f"{message} Check its memory.", status=503, code="server_unavailable")
        while len(self._records) > _REMEMBERED:
            self._records.popitem(last=False)

    def _refuse_if_guilty(self, call: Call) -> None:
        known = self._records.get(call.errand.fingerprint)
        if known and known.strikes >= _STRIKES:
            self._records.move_to_end(call.errand.fingerprint)
            record(self.fix_id, "refused", "a request that brought the server down twice")
            message = (
                "This request brought the server down twice while it ran alone, so it is refused. "
                "Change it, or restart fixserve. The server's log shows the crash."
            )
            raise ApiError(message, status=400, code="request_kills_server")
