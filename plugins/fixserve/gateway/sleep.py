"""Ends a server that has been idle for `idle_seconds`, and answers polls in its place."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.api_key import wrong_key
from fixserve.gateway.backend import Backend
from fixserve.gateway.child_client import Answer, ChildClient
from fixserve.gateway.child_process import ChildProcess
from fixserve.gateway.request_gate import RequestGate
from fixserve.gateway.steps import AttemptInterruptedError
from fixserve.journal.reporting import HEADER
from fixserve.protocol.chunk import Headers
from fixserve.records import log_failure, logger

_CHECK_SECONDS = 0.1
# The polls that are under way get this long to end.
_POLL_SECONDS = 5.0
_SAVING_SECONDS = 600.0
# The server's rule on `Host` is learnt the first time that one is not local.
_FOREIGN_HOST = "fixserve.invalid"

ReadAsAClient = Callable[[str, Headers], Awaitable[Answer]]


@dataclass
class _LastAnswers:
    """The server's answers to each polled route just before it slept, with its key and without."""

    with_key: dict[str, Answer] = field(default_factory=dict)
    without_key: dict[str, Answer] = field(default_factory=dict)


class Sleep:
    """Puts the child to sleep when it is idle, and wakes it for the next request.

    `read` gives what a client would get for a GET. `before_sleep` may ask the child once more.
    """

    def __init__(
        self,
        child: ChildClient,
        backend: Backend,
        gate: RequestGate,
        read: ReadAsAClient,
        before_sleep: Callable[[], Awaitable[None]],
    ) -> None:
        self._child = child
        self._backend = backend
        self._gate = gate
        self._read = read
        self._before_sleep = before_sleep
        self._seconds = child.settings.idle_seconds
        self._requests = 0
        self._polls = 0
        self._used_at = 0.0
        self._answers: _LastAnswers | None = None

    @contextmanager
    def request(self) -> Iterator[None]:
        """Wake the server, and keep it awake for the length of a `with` block."""
        self._requests += 1
        self._answers = None
        self._child.supervisor.wake()
        try:
            yield
        finally:
            self._requests -= 1
            self._used_at = time.monotonic()

    def check_before_waking(self, http: web.BaseRequest) -> None:
        """Raise ApiError for a POST that a sleeping server would only refuse for its key."""
        if (
            self._answers
            and http.method == "POST"
            and self._gate.has_the_servers_key(http) is False
        ):
            raise wrong_key()

    def is_a_poll(self, http: web.BaseRequest, route: str) -> bool:
        """Return whether a request must neither wake the server nor keep it awake."""
        if not self._seconds or http.method not in ("GET", "HEAD") or http.body_exists:
            return False
        # A router's answer about one of its models is not among those that are kept.
        return route in self._backend.polled_routes and "model" not in http.query

    async def answer_poll(
        self,
        http: web.BaseRequest,
        route: str,
        pass_on: Callable[[], Awaitable[web.StreamResponse]],
    ) -> web.StreamResponse:
        """Return the last answer of a server that sleeps, or else what `pass_on` gives."""
        if self._answers is None:
            self._polls += 1
            try:
                return await self._passed_on(http, pass_on)
            finally:
                self._polls -= 1
        answers = self._answers
        await self._backend.check_host(self._child, http.headers.get("Host", ""), wait=False)
        if (response := self._last_answer(answers, http, route)) is not None:
            return response
        with self.request():
            await self._child.supervisor.ready()
            return await self._passed_on(http, pass_on)

    async def _passed_on(
        self, http: web.BaseRequest, pass_on: Callable[[], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if "Origin" in http.headers and self._child.supervisor.is_ready:
            await self._gate.refusal(http)  # this learns the CORS headers for that origin
        return await pass_on()

    def _last_answer(
        self, answers: _LastAnswers, http: web.BaseRequest, route: str
    ) -> web.Response | None:
        """Return None if only the server can judge the caller's key or origin."""
        has_key = self._gate.has_the_servers_key(http)
        answer = (answers.with_key if has_key else answers.without_key)[route]
        cors = self._gate.cors_of(http) if "Origin" in http.headers else []
        if cors is None or (has_key is None and answer.status in (401, 403)):
            return None
        replaced = {name.lower() for name, _ in cors}
        own = [pair for pair in answer.headers if pair[0].lower() not in replaced]
        return answer._replace(headers=[*own, *cors]).as_response()

    async def run(self) -> None:
        """Put each run of the server to sleep once it is idle, if the settings ask for that."""
        supervisor = self._child.supervisor
        while self._seconds and not supervisor.stopping.is_set():
            try:
                process = await supervisor.ready()
                left = max(self._used_at, process.ready_at) + self._seconds - time.monotonic()
                if left > 0 or self._requests or process.working_on:
                    await asyncio.sleep(max(left, _CHECK_SECONDS))
                else:
                    await self._fall_asleep(process)
            except (ApiError, AttemptInterruptedError):  # the server has ended meanwhile
                await asyncio.sleep(_CHECK_SECONDS)
            except Exception as error:
                log_failure("putting the server to sleep", error)
                self._used_at = time.monotonic()

    async def _fall_asleep(self, process: ChildProcess) -> None:
        """Save the caches and end the server, unless a request comes in the meantime."""
        supervisor = self._child.supervisor
        used_at = self._used_at

        def is_still_idle() -> bool:
            is_unused = not self._requests and self._used_at == used_at
            return is_unused and supervisor.process is process and supervisor.is_ready

        if jobs := supervisor.begin_last_work():
            await asyncio.wait(jobs, timeout=_SAVING_SECONDS)
        answers = await self._ask_for_last_answers()
        await self._before_sleep()
        if not is_still_idle():
            return
        self._answers = answers
        deadline = time.monotonic() + _POLL_SECONDS
        while self._polls and time.monotonic() < deadline:
            await asyncio.sleep(_CHECK_SECONDS)
        if not is_still_idle() or supervisor.stopping.is_set():
            self._answers = None
            return
        logger.warning("fixserve: asleep after %d s. The next request wakes it.", self._seconds)
        await supervisor.sleep()

    async def _ask_for_last_answers(self) -> _LastAnswers:
        with suppress(ApiError):
            await self._backend.check_host(self._child, _FOREIGN_HOST, wait=True)
        key_headers = self._backend.key_headers()
        answers = _LastAnswers()
        quiet = [(HEADER, "0")]
        for route in self._backend.polled_routes:
            answer = await self._read(route, quiet)
            answers.without_key[route] = answer
            if key_headers:
                answer = await self._read(route, [*quiet, *key_headers])
            answers.with_key[route] = answer
        return answers
