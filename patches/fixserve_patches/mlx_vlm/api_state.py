"""Sets again, after a restart, the server's settings that clients had changed through its API."""

from collections.abc import AsyncIterator
from typing import Any

from fixserve import Chunk, record
from fixserve.gateway.api_state import ApiChange
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.sse import json_object

_ROUTES = ("/settings", "/v1/settings")


class RuntimeSettings(Layer):
    """Keeps what `PATCH /v1/settings` has set, such as the KV cache's quantisation."""

    place = Place.ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._latest: ApiChange | None = None
        self._values: dict[str, Any] = {}
        self._is_lost = False

    def keeps_changes_to(self, method: str, route: str) -> bool:
        return method == "PATCH" and route in _ROUTES

    async def note_change(self, change: ApiChange) -> None:
        reply = json_object(change.reply)
        # After a lost change, the server has gone back to its defaults, as it does for "replace".
        if reply.get("op") == "replace" or self._is_lost:
            self._values = {}
        # The server answers 200 even if it has rejected some of the values.
        self._values |= reply.get("applied") or {}
        self._latest = change
        self._is_lost = False

    async def after_restart(self) -> None:
        if self._latest is None or not self._values:
            return
        self._is_lost = await self._latest.send_again(self.child, self._values) != 200
        if not self._is_lost:
            record(self.fix_id, "repaired", "set the server's settings again")

    def applies_to(self, request: GatewayRequest) -> bool:
        return self._is_lost

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        if self._latest:
            raise self._latest.lost()
        async for chunk in call_next(request):
            yield chunk
