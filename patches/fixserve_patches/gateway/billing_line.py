"""The layer of `billing-line`."""

import re
from collections.abc import AsyncIterator

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import whole_body, with_whole_body
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import Path, at, replaced

_NAME = "x-anthropic-billing-header:"
_LINE = re.compile(rf"{_NAME}(?: ?[\w.-]+=[^;\s]*;)+")
_FIXED_LINE = f"{_NAME} cc_version=0;"
# The first message has its text as a string, or in parts.
_PLACES: list[Path] = [("messages", 0, "content"), ("messages", 0, "content", 0, "text")]


class BillingLine(Layer):
    """Replaces the line at the start of Claude Code's system prompt with a fixed one."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return _place_of_line(request) is not None

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        place = _place_of_line(request)
        assert place is not None
        body = await whole_body(request)
        record(self.fix_id, "repaired", "held a billing line still", once=True)
        body = replaced(body, place, _LINE.sub(_FIXED_LINE, at(body, place), count=1))
        async for chunk in call_next(await with_whole_body(request, body)):
            yield chunk


def _place_of_line(request: GatewayRequest) -> Path | None:
    """Return where the line is. A very large body is searched only if the edge has parsed it."""
    for place in _PLACES:
        text = at(request.large_fields or request.body, place)
        if isinstance(text, str) and _LINE.match(text):
            return place
    return None
