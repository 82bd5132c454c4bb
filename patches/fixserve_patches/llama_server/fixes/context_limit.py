"""Rewords the server's refusal. Its web UI and some clients read its own fields, which stay."""

from collections.abc import AsyncIterator
from dataclasses import replace

from fixserve import Chunk, record
from fixserve.errors import ContextFullError
from fixserve.gateway.backend import Layer
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.journal.reporting import note_error
from fixserve.protocol import sse
from fixserve.protocol.paths import at
from fixserve_patches.llama_server.adapter.dialects import Completions

_CONTEXT_FULL = "exceed_context_size_error"


class ContextLimit(Layer):
    """Refuses a prompt that is too long in OpenAI's words, which the edge knows too."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return isinstance(request.dialect, Completions)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        async for chunk in call_next(request):
            is_refusal = chunk.head is not None and chunk.head.status >= 400
            if is_refusal and at(chunk.json, ("error", "type")) == _CONTEXT_FULL:
                yield self._reworded(request, chunk)
            else:
                yield chunk

    def _reworded(self, request: GatewayRequest, refusal: Chunk) -> Chunk:
        assert refusal.head is not None
        own = refusal.json["error"]
        param = "messages" if request.is_chat else "prompt"
        error = ContextFullError(own.get("n_prompt_tokens", 0), own.get("n_ctx", 0), param)
        record(self.fix_id, "refused", f"a prompt of {error.prompt_tokens} tokens")
        note_error(request.state.number, error)
        message = f"{error} ({own.get('message')})"
        body = {
            "error": {**own, **error.body()["error"], "message": message, "type": _CONTEXT_FULL}
        }
        return request.chunk(sse.encode_json(body), replace(refusal.head, status=400))
