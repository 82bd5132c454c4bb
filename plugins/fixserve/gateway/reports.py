"""The gateway's status and metrics, which never wait long for the child."""

import asyncio
import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from aiohttp import web

from fixserve.fix import Server
from fixserve.gateway.backend import Backend, Layer
from fixserve.gateway.child_client import ChildClient
from fixserve.host.selection import Decision, as_shown
from fixserve.journal.entries import JOURNAL
from fixserve.journal.snapshot import STATUS_PATH, shown_at, snapshot
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body, at, objects_in

_PROMPT_SECONDS = 0.7
_MODELS = "/v1/models"
_ACTIVE = ("on", "untested")
_NOT_TOLD = "its mark in the temporary folder was removed while the server started"
Status = dict[str, Any]


class Overview(NamedTuple):
    """The entries of /v1/models, the server's own first, and how many fixes are on."""

    models: Sequence[Body]
    fixes: int


class Reports:
    """Joins what the gateway knows with what its child says."""

    def __init__(
        self, server: Server, decisions: Sequence[Decision], child: ChildClient, backend: Backend
    ) -> None:
        self._backend = backend
        self._server = server
        self._decisions = decisions
        self._child = child
        # The latest status of a Python child. It includes the totals of those that slept before it.
        self._of_the_child: Status = {}
        self._of_sleepers: Status = {}
        self._sleeps_counted = 0

    async def answer(self, route: str, headers: Headers) -> web.Response:
        body, kind = shown_at(route, await self._status(headers))
        return web.Response(body=body, headers={"Content-Type": kind})

    async def overview(self, readers: Mapping[str, Layer]) -> Overview:
        headers = self._backend.key_headers()
        listed = await self._child.look(_MODELS, headers) or {}
        if reader := readers.get(_MODELS):
            listed = await reader.edit_read(headers, listed)
        servers = (await self._status(headers))["servers"]
        fixes = [fix for own in servers if own["name"] == self._server.name for fix in own["fixes"]]
        count = sum(fix["state"] in _ACTIVE for fix in fixes)
        return Overview(objects_in(at(listed, ("data",))), count)

    async def refresh(self) -> None:
        """Ask the child for its status, which stays on show while it sleeps."""
        await self._ask_the_child(self._backend.key_headers())

    async def _status(self, headers: Headers) -> Status:
        state = await self._ask_the_child(headers)
        status = copy.deepcopy(self._of_the_child) or snapshot([])
        self._add_own_fixes(status)
        supervisor = self._child.supervisor
        process = supervisor.process
        is_running = process is not None and not process.ended.done()
        status["child"] = {
            "pid": process.pid if process and (is_running or state != "asleep") else None,
            "state": state,
            "restarts": supervisor.restarts,
            "latest_restarts": [each._asdict() for each in reversed(supervisor.latest_restarts)],
            "sleeps": supervisor.sleeps,
        }
        if state == "asleep" and not is_running:
            for sizes in (status["memory_bytes"], status["checkpoint_bytes"]):
                if sizes:
                    sizes["held"] = 0
        return status | {"requests": JOURNAL.shown(), "saved": JOURNAL.savings()}

    def _add_own_fixes(self, status: Status) -> None:
        """Add the fixes that run in the gateway to those of the child."""
        name = self._server.name
        own = next((server for server in status["servers"] if server["name"] == name), None)
        if own is None:
            own = {"name": name, "version": as_shown(self._backend.version), "fixes": []}
            status["servers"].append(own)
        inside = {fix["id"]: fix for fix in own["fixes"]}
        for outside in (decision.status() for decision in self._decisions):
            if (fix := inside.get(outside["id"])) is None:
                own["fixes"].append(outside)
                continue
            _add_events(fix, outside)
            if fix["state"] in _ACTIVE and self._is_off_in_gateway(fix["id"]):
                fix |= {"state": "skipped", "reason": _NOT_TOLD}

    def _is_off_in_gateway(self, fix_id: str) -> bool:
        process = self._child.supervisor.process
        return (
            process is not None
            and self._child.supervisor.is_ready
            and fix_id not in process.fixes_on
        )

    async def _ask_the_child(self, headers: Headers) -> str:
        """Return its state. Unless that is "ready", its last answer has to do."""
        supervisor = self._child.supervisor
        if supervisor.is_asleep:
            return "asleep"
        if supervisor.process and supervisor.process.is_suspended():
            return "not answering"
        if not supervisor.is_ready:
            return "starting"
        if self._server.program:
            return await self._look_at_a_native_child(headers)
        with suppress(asyncio.TimeoutError):
            asked = self._child.look(STATUS_PATH, headers)
            if answer := await asyncio.wait_for(asked, _PROMPT_SECONDS):
                self._take(answer)
            return "ready" if supervisor.is_ready else "starting"
        return "asleep" if supervisor.is_asleep else "busy"

    async def _look_at_a_native_child(self, headers: Headers) -> str:
        """Return its state. It answers for its health at once, even in the middle of a step."""
        try:
            asked = self._child.probe(self._backend.health_routes[0], headers)
            await asyncio.wait_for(asked, _PROMPT_SECONDS)
        except asyncio.TimeoutError:
            return "asleep" if self._child.supervisor.is_asleep else "not answering"
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._ask_for_details(headers), _PROMPT_SECONDS)
        return "ready"

    async def _ask_for_details(self, headers: Headers) -> None:
        await self._backend.show_model(self._child, headers)
        await self._backend.watch_prefills(self._child, headers)

    def _take(self, status: Status) -> None:
        """Keep a Python child's status. A sleep ends its process, but must not end its totals."""
        sleeps = self._child.supervisor.sleeps
        if sleeps != self._sleeps_counted:
            self._sleeps_counted = sleeps
            self._of_sleepers = self._of_the_child
        if self._of_sleepers:
            for source, count in self._of_sleepers["prompt_tokens"].items():
                status["prompt_tokens"][source] += count
            earlier = _fixes_in(self._of_sleepers)
            for name, fix in _fixes_in(status).items():
                if name in earlier:
                    _add_events(fix, earlier[name])
        self._of_the_child = status


def _fixes_in(status: Status) -> dict[str, Status]:
    return {fix["id"]: fix for server in status["servers"] for fix in server["fixes"]}


def _add_events(fix: Status, other: Status) -> None:
    """Add what a fix has done in another process to its entry."""
    fix["events"] = Counter(fix["events"]) + Counter(other["events"])
    fix["latest"] = other["latest"] | fix["latest"]
