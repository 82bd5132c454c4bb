"""Has a dead, hung or sick child restarted, and finds out which request killed it."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from fixserve.errors import ApiError
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.blame import Blame
from fixserve.gateway.child_client import ChildClient, ChildDiedError
from fixserve.gateway.child_process import ChildProcess, Ended
from fixserve.gateway.compute_check import ComputeCheck
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.stall import StallWatch
from fixserve.gateway.steps import CallNext
from fixserve.protocol.chunk import Chunk
from fixserve.records import record

_REPEATS = 20
_MAX_STALLS = 4
# After so many SIGKILLs at one point of a request, the server is watched without that request.
_KILLS_BY_CHANCE = 2
_SHORTEST_TRIAL_SECONDS = 1.5
_LONGEST_TRIAL_SECONDS = 30.0


@dataclass
class _History:
    """The deaths that one request has seen. It had got to `died_at` at the last `repeats`.

    `kills` counts those that may have been for memory, and `lifetime` is how long the last such
    child had been ready. `outlived` is the child that has since stayed up without this request.
    """

    died_at: int | None = None
    repeats: int = 0
    stalls: int = 0
    kills: int = 0
    lifetime: float = 0
    outlived: ChildProcess | None = None

    @property
    def is_doubtful(self) -> bool:
        # A kill from outside is nobody's fault, unless it keeps coming at the same point.
        return self.stalls > 0 or self.kills >= _KILLS_BY_CHANCE or self.repeats > _REPEATS // 2


def patience_for(request: GatewayRequest) -> int:
    """Return how many times the usual limit a step may take, since a stall may have been none.

    A request that has stalled runs alone, so this holds for the whole process.
    """
    return int(2 ** request.state.of_steps.get(_History).stalls)


class _Isolation:
    """Lets requests in, oldest first. One that must run alone has the child to itself.

    A new request may go ahead of such a one, but only while older requests still block that one.
    """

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
        if not self._waiting or any(self._inside.values()):
            return
        for number in sorted(self._waiting):
            alone, let_in = self._waiting[number]
            if alone and self._inside:
                if min(self._inside) < number:
                    continue
                return
            del self._waiting[number]
            self._inside[number] = alone
            let_in.set()
            if alone:
                return


class Supervision(Layer):
    """Runs each attempt, alone if its request is under suspicion of a crash or a hang."""

    place = Place.BEFORE_ATTEMPT
    restarts_child = True

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._blame = Blame()
        self._isolation = _Isolation()
        self._compute_check = ComputeCheck(child, self.backend, fix_id)
        self._watch = StallWatch(child, self.backend)
        self._watching = asyncio.ensure_future(self._watch_for_stalls())

    async def _watch_for_stalls(self) -> None:
        with suppress(ApiError):  # the gateway is shutting down
            await self._watch.run()

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        state = request.state
        history = state.of_steps.get(_History)
        self._watch.headers = request.headers
        self._refuse_if_guilty(request)
        alone = history.is_doubtful or self._blame.is_suspect(state.fingerprint)
        async with self._isolation.entered(state.number, alone=alone):
            self._refuse_if_guilty(request)  # a twin may have been found guilty in the meantime
            if history.kills >= _KILLS_BY_CHANCE:
                await self._watch_idle_server(request, history)
            await self._compute_check.before_attempt(request)
            self._watch.patience = patience_for(request)
            try:
                async for chunk in call_next(request):
                    has_failed = chunk.status >= 400 if chunk.head else chunk.error
                    if has_failed:
                        await self._compute_check.after_error(request, chunk)
                    yield chunk
            except ChildDiedError as death:
                if state.number in death.process.last_worked_on:
                    self._note_death(request, death.process, history)
                self._refuse_if_guilty(request)
                death.retrying_fix = self.fix_id
                raise
        self._blame.clear(state.fingerprint)

    async def _watch_idle_server(self, request: GatewayRequest, history: _History) -> None:
        """Tell a kill for this request's memory from kills that come anyway.

        The server gets no work for twice as long as the last one lived. If it is killed even so,
        the request is cleared. If not, a kill during the next attempt counts as a crash.
        """
        process = await self.child.supervisor.ready()
        seconds = min(max(2 * history.lifetime, _SHORTEST_TRIAL_SECONDS), _LONGEST_TRIAL_SECONDS)
        await asyncio.wait([process.ended], timeout=process.ready_at + seconds - time.monotonic())
        if process.ended.done():
            history.kills = 0
            self._blame.clear(request.state.fingerprint)
        else:
            history.outlived = process

    def _note_death(self, request: GatewayRequest, process: Ended, history: _History) -> None:
        state = request.state
        alone = len(process.last_worked_on) == 1
        advanced = history.died_at not in (None, state.delivered)
        history.repeats = 1 if advanced else history.repeats + 1
        history.died_at = state.delivered
        is_its_doing = not process.killed_from_outside
        if isinstance(process, ChildProcess) and process.may_be_killed_for_memory:
            history.kills = 1 if advanced else history.kills + 1
            history.lifetime = time.monotonic() - process.ready_at
            is_its_doing = process is history.outlived and not advanced
        if process.stalled:
            history.stalls = 1 if advanced else history.stalls + 1
        elif is_its_doing:
            untouched = process.ever_worked_on == {state.number}
            self._blame.note_crash(
                state.fingerprint, alone=alone, untouched=untouched, advanced=advanced
            )
        if history.stalls >= _MAX_STALLS:
            why = f"seemed to hang {_MAX_STALLS} times on this request"
            raise self._give_up(why, "If its steps are only slow, raise --stall-seconds.")
        if alone and history.repeats >= _REPEATS:
            why = f"was killed {_REPEATS} times at the same point of this request"
            raise self._give_up(why, "Check its memory.")

    def _give_up(self, why: str, remedy: str) -> ApiError:
        record(self.fix_id, "warned", f"gave up, as the server {why}")
        return ApiError(f"The server {why}. {remedy}", status=503, code="server_unavailable")

    def _refuse_if_guilty(self, request: GatewayRequest) -> None:
        if seconds := self._blame.seconds_refused(request.state.fingerprint):
            record(self.fix_id, "refused", "a request that brought the server down twice")
            message = (
                "This request brought the server down twice while it ran alone, so it is refused "
                f"for the next {math.ceil(seconds)} s. Change it. The server's log shows the "
                "crash. A kill by signal 9 most likely means that it takes too much memory."
            )
            raise ApiError(message, status=400, code="request_kills_server")
