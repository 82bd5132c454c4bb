"""Makes a translated request mean what it does on llama-server's own routes."""

from typing import Any

from fixserve import ApiError, Chunk
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol import sse
from fixserve.protocol.paths import Body, without
from fixserve_patches.gateway.edge import Edge
from fixserve_patches.llama_server.adapter import dialects, router
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.version import is_numbered

_TRIES_TO_COUNT = 3


class LlamaServerEdge(Edge):
    """Leaves a message's parts as they are, since the server joins them to suit its template."""

    names_servers_model = True

    def for_server(self, chat: dict[str, Any], given: Body) -> Body:
        """Lay the server's own fields, which a client may send as `extra_params`, over the chat."""
        extra = chat.pop("extra_params", None)
        if isinstance(extra, dict):
            chat |= extra
        # Neither API has a place for a second choice.
        return without(chat, "n", "n_cmpl")

    def target_for(self, request: GatewayRequest, route: str) -> str:
        return self.backend.prefix + router.route_as_for(request, route)

    async def count_tokens(self, request: GatewayRequest, chat: Body, call_next: CallNext) -> Chunk:
        if not is_numbered(self.backend.version):
            return await self.ask(request, dialects.COUNT_ROUTE, chat, call_next)
        rendered = await self.ask(request, dialects.RENDER_ROUTE, chat, call_next)
        if "prompt" not in rendered.json:
            return rendered
        assert request.state.sent, "the server has rendered it"
        # The steps may have named the model.
        count = await self._count(request.state.sent[-1], rendered.json["prompt"])
        return request.chunk(sse.encode_json({"input_tokens": count}), rendered.head)

    async def _count(self, request: GatewayRequest, prompt: str) -> int:
        """Return the number of a prompt's tokens. No step would try again after a restart."""
        reader = Reader(self.child, request, blame=False)
        for _ in range(_TRIES_TO_COUNT):
            answer = await reader.ask("/tokenize", {"content": prompt, "add_special": True})
            if "tokens" in answer:
                return len(answer["tokens"])
        message = "The server did not count this prompt's tokens. Try again shortly."
        raise ApiError(message, status=503, code="server_unavailable")
