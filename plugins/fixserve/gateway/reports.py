"""The gateway's status and metrics, which never wait long for the child."""

import asyncio
import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

from fixserve.fix import Server
from fixserve.gateway.call import Headers
from fixserve.gateway.child_client import ChildClient
from fixserve.host.selection import Decision
from fixserve.status.snapshot import STATUS_PATH, shown_at, snapshot

_PROMPT_SECONDS = 0.7


class Reports:
    def __init__(self, server: Server, decisions: Sequence[Decision], link: ChildClient) -> None:
        self._server = server
        self._decisions = decisions
        self._link = link
        self._last_of_the_child: dict[str, Any] = {}

    async def answer(self, route: str, headers: Headers) -> web.Response:
        state = await self._ask_the_child(headers)
        status = copy.deepcopy(self._last_of_the_child) or snapshot([])
        name, supervisor = self._server.name, self._link.supervisor
        if not (own := next((s for s in status["servers"] if s["name"] == name), None)):
            own = {"name": name, "version": self._link.backend.version, "fixes": []}
            status["servers"].append(own)
        inside = {fix["id"]: fix for fix in own["fixes"]}
        for outside in (decision.status() for decision in self._decisions):
            if (fix := inside.get(outside["id"])) is None:
                own["fixes"].append(outside)
            else:
                fix["events"] = Counter(fix["events"]) + Counter(outside["events"])
        pid = supervisor.child and supervisor.child.pid
        status["child"] = {"pid": pid, "restarts": supervisor.restarts, "state": state}
        body, kind = shown_at(route, status)
        return web.Response(body=body, headers={"Content-Type": kind})

    async def _ask_the_child(self, headers: Headers) -> str:
        """Returns its state. Unless that is "ready", its last answer has to do."""
        if not self._link.supervisor.is_ready:
            return "starting"
        if self._server.program:
            return "ready"
        with suppress(asyncio.TimeoutError):
            asked = self._link.look(STATUS_PATH, headers)
            answer = await asyncio.wait_for(asked, _PROMPT_SECONDS)
            self._last_of_the_child = answer or self._last_of_the_child
            return "ready" if self._link.supervisor.is_ready else "starting"
        return "busy"
