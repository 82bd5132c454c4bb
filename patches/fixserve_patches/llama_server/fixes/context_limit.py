"""Rewords the server's refusal. Its web UI and some clients read its own fields, which stay."""

import json

from fixserve import Chunk, record
from fixserve.errors import ContextFullError
from fixserve.gateway.backend import Call, Head, Layer, Relay, Sink
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.dialects import DIALECTS, Native


class ContextLimit(Layer):
    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        is_standard = call.route in DIALECTS and not isinstance(call.dialect, Native)
        await onward(call, _Reworded(sink, call, self.fix_id) if is_standard else sink)


class _Reworded(Sink):
    def __init__(self, onward: Sink, call: Call, fix_id: str) -> None:
        super().__init__(onward)
        self._call = call
        self._fix_id = fix_id

    async def whole(self, head: Head, data: bytes) -> None:
        if head.status >= 400 and (body := self._reworded(self._call.chunk(data))):
            head, data = Head(400, head.headers), json.dumps(body).encode()
        await self.onward.whole(head, data)

    def _reworded(self, chunk: Chunk) -> Body | None:
        own, dialect = chunk.json.get("error"), self._call.dialect
        if not isinstance(own, dict) or own.get("type") != "exceed_context_size_error":
            return None
        param = "messages" if dialect.is_chat else "prompt"
        error = ContextFullError(own.get("n_prompt_tokens", 0), own.get("n_ctx", 0), param)
        record(self._fix_id, "refused", f"a prompt of {error.prompt_tokens} tokens")
        body = dialect.error_body(error)
        if isinstance(dialect, Anthropic):
            return {**body, "error": own | body["error"]}
        message = f"{body['error']['message']} ({own.get('message')})"
        return {"error": own | body["error"] | {"message": message, "type": own["type"]}}
