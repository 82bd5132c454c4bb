"""The layer of `billing-line`."""

import re

from fixserve import record
from fixserve.gateway.backend import Call, Layer, Relay, Sink, whole_body, with_whole_body
from fixserve.protocol.paths import Path, at, replaced

_NAME = "x-anthropic-billing-header:"
_LINE = re.compile(rf"{_NAME}(?: ?[\w.-]+=[^;\s]*;)+")
_HELD = f"{_NAME} cc_version=0;"
# A proxy in front may have made a chat completion of it.
_PLACES: list[Path] = [("system",), ("messages", 0, "content")]
_PLACES += [(*place, 0, "text") for place in _PLACES]


class BillingLine(Layer):
    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        body = await whole_body(call) if "/messages" in call.route or not call.bulk else {}
        for place in _PLACES:
            if isinstance(text := at(body, place), str) and (line := _LINE.match(text)):
                record(self.fix_id, "repaired", "held a billing line still", once=True)
                held = replaced(body, place, _HELD + text[line.end() :])
                call = await with_whole_body(call, held)
                break
        await onward(call, sink)
