"""The gateway's status and metrics, which never wait long for the child."""

import asyncio
import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

import fixserve
from fixserve import events, metrics
from fixserve.fix import Server
from fixserve.gateway.backend import STATUS_PATH
from fixserve.gateway.exchange import Headers
from fixserve.gateway.link import Link
from fixserve.selection import Decision

METRICS_PATH = "/fixserve/metrics"
_PROMPT_SECONDS = 0.7


class Reports:
    def __init__(self, server: Server, decisions: Sequence[Decision], link: Link) -> None:
        self._server = server
        self._decisions = decisions
        self._link = link
        self._last_of_the_child: dict[str, Any] = {}

    async def answer(self, route: str, headers: Headers) -> web.Response:
        state = await self._ask_the_child(headers)
        status: dict[str, Any] = copy.deepcopy(self._last_of_the_child) or {
            "fixserve": fixserve.__version__,
            "servers": [],
            "prompt_tokens": events.prompt_tokens(),
            "checkpoint_bytes": {},
        }
        name, keeper = self._server.name, self._link.keeper
        if not (own := next((s for s in status["servers"] if s["name"] == name), None)):
            own = {"name": name, "version": self._link.backend.version, "fixes": []}
            status["servers"].append(own)
        own["fixes"] += [decision.status() for decision in self._decisions]
        pid = keeper.child and keeper.child.pid
        status["child"] = {"pid": pid, "restarts": keeper.restarts, "state": state}
        if route == STATUS_PATH:
            return web.json_response(status)
        return web.Response(
            body=metrics.render(status).encode(), headers={"Content-Type": metrics.CONTENT_TYPE}
        )

    async def _ask_the_child(self, headers: Headers) -> str:
        """Returns its state. Unless that is "ready", its last answer has to do."""
        if not self._link.keeper.is_ready:
            return "starting"
        if self._server.program:
            return "ready"
        with suppress(asyncio.TimeoutError):
            asked = self._link.look(STATUS_PATH, headers)
            answer = await asyncio.wait_for(asked, _PROMPT_SECONDS)
            self._last_of_the_child = answer or self._last_of_the_child
            return "ready" if self._link.keeper.is_ready else "starting"
        return "busy"
