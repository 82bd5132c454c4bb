"""With a projector, builds up to 9222 read a prompt as a C string, so it ends at its first NUL."""

import json
import re

from fixserve import record
from fixserve.gateway.backend import Call, Layer, Relay, Sink
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import setup_of

# A schema, a grammar or a stop string may mean a NUL, and the server reads those whole.
_OF_THE_PROMPT = {"messages", "system", "input", "instructions", "prompt"}
_NUL = rb"\u0000"
_AFTER_WHOLE_ESCAPES = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")


def _without_nul(value: object) -> object:
    return json.loads(_AFTER_WHOLE_ESCAPES.sub(r"\1\\ufffd", json.dumps(value)))


class NulCharacters(Layer):
    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        may_have_one = call.route in DIALECTS and _NUL in call.data
        if may_have_one and (await setup_of(self.link, call)).takes_media:
            texts = {name: _without_nul(call.body[name]) for name in _OF_THE_PROMPT & {*call.body}}
            if (body := {**call.body, **texts}) != call.body:
                record(self.fix_id, "repaired", "put U+FFFD in place of a NUL")
                call = call.with_body(body)
        await onward(call, sink)
