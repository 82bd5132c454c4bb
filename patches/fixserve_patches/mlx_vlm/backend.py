"""Says how the gateway runs mlx-vlm's server."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from fixserve.gateway.backend import Backend
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol import sse
from fixserve.protocol.chunk import Headers
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.openai import Chat
from fixserve.protocol.paths import Path
from fixserve_patches.mlx.adapter.core import is_an_mpi_rank
from fixserve_patches.mlx.wrong_format import refuse_a_gguf
from fixserve_patches.mlx_vlm.adapter.upstream import API_KEY_VARIABLE


class _Chat(Chat):
    """Before 0.5 the counts have the names of another API."""

    counts: ClassVar[Mapping[Path, str]] = {
        ("usage", "input_tokens"): "prompt",
        ("usage", "output_tokens"): "generated",
        **Chat.counts,
    }


_CHAT = _Chat()


class MlxVlm(Backend):
    default_host = "0.0.0.0"
    compute_error = re.compile(rb'"(generation_failed|out_of_memory)"|\[(METAL|metal::)')

    def wants_gateway(self) -> bool:
        # Its ranks cannot end together as mlx-lm's do, so one must not be restarted alone.
        is_a_rank = "MLX_RANK" in self.variables or is_an_mpi_rank(self.variables)
        return super().wants_gateway() and not is_a_rank

    def refusal_to_start(self) -> int | None:
        refuse_a_gguf(self.options("model").get("model", ""))
        return None

    def dialect(self, route: str) -> Dialect:
        usual = super().dialect(route)
        return _CHAT if isinstance(usual, Chat) else usual

    def keys(self) -> Sequence[str]:
        key = self.options("api-key").get("api_key") or self.variables.get(API_KEY_VARIABLE)
        return [key] if key else []

    def own_headers(self) -> Headers:
        return self.key_headers()

    def is_ready(self, status: int, body: bytes) -> bool:
        return not sse.json_object(body).get("preload_in_progress")

    def computes(self, route: str) -> bool:
        chat_route = re.sub("/(count_tokens|input_tokens|compact)$", "", route)
        return super().computes(route) or self.dialect(chat_route).is_chat

    def smallest_requests(
        self, request: GatewayRequest
    ) -> Sequence[tuple[str, Mapping[str, object]]]:
        if request.route.endswith("/embeddings"):
            return [(request.route, {"input": "a"})]
        # Under another adapter the server would load the model anew.
        adapter = {name: request.body[name] for name in request.body.keys() & {"adapter_path"}}
        chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, **adapter}
        return [("/v1/chat/completions", chat)]
