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
from fixserve.host.selection import Decision
from fixserve.journal.entries import JOURNAL
from fixserve.journal.snapshot import STATUS_PATH, shown_at, snapshot
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body, at, objects_in
from fixserve.records import sampling

_PROMPT_SECONDS = 0.7
_MODELS = "/v1/models"
_ACTIVE = ("on", "untested")
_NOT_TOLD = "its mark in the temporary folder was removed while the server started"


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
        self._last_of_the_child: dict[str, Any] = {}

    async def answer(self, route: str, headers: Headers) -> web.Response:
        body, kind = shown_at(route, await self._status(headers))
        return web.Response(body=body, headers={"Content-Type": kind})

    async def overview(self, readers: Mapping[str, Layer]) -> Overview:
        headers = [("Authorization", f"Bearer {key}") for key in self._backend.keys() or ()][:1]
        listed = await self._child.look(_MODELS, headers) or {}
        if reader := readers.get(_MODELS):
            listed = await reader.edit_read(headers, listed)
        servers = (await self._status(headers))["servers"]
        fixes = [fix for own in servers if own["name"] == self._server.name for fix in own["fixes"]]
        count = sum(fix["state"] in _ACTIVE for fix in fixes)
        return Overview(objects_in(at(listed, ("data",))), count)

    async def _status(self, headers: Headers) -> dict[str, Any]:
        state = await self._ask_the_child(headers)
        status = copy.deepcopy(self._last_of_the_child) or snapshot([])
        name = self._server.name
        supervisor = self._child.supervisor
        own = next((server for server in status["servers"] if server["name"] == name), None)
        if own is None:
            own = {"name": name, "version": self._child.backend.version, "fixes": []}
            status["servers"].append(own)
        inside = {fix["id"]: fix for fix in own["fixes"]}
        for outside in (decision.status() for decision in self._decisions):
            if (fix := inside.get(outside["id"])) is None:
                own["fixes"].append(outside)
                continue
            fix["events"] = Counter(fix["events"]) + Counter(outside["events"])
            if fix["state"] in _ACTIVE and self._is_off_in_gateway(fix["id"]):
                fix |= {"state": "skipped", "reason": _NOT_TOLD}
        pid = supervisor.process and supervisor.process.pid
        status["child"] = {"pid": pid, "restarts": supervisor.restarts, "state": state}
        return status | {"requests": JOURNAL.shown()}

    def _is_off_in_gateway(self, fix_id: str) -> bool:
        process = self._child.supervisor.process
        return (
            process is not None
            and self._child.supervisor.is_ready
            and fix_id not in process.fixes_on
        )

    async def _look_at_a_native_child(self, headers: Headers) -> None:
        await self._backend.watch_prefills(self._child, headers)
        if not sampling():
            await self._backend.show_defaults(self._child, headers)

    async def _ask_the_child(self, headers: Headers) -> str:
        """Return its state. Unless that is "ready", its last answer has to do."""
        if not self._child.supervisor.is_ready:
            return "starting"
        if self._server.program:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._look_at_a_native_child(headers), _PROMPT_SECONDS)
            return "ready"
        with suppress(asyncio.TimeoutError):
            asked = self._child.look(STATUS_PATH, headers)
            answer = await asyncio.wait_for(asked, _PROMPT_SECONDS)
            self._last_of_the_child = answer or self._last_of_the_child
            return "ready" if self._child.supervisor.is_ready else "starting"
        return "busy"
