"""The set-ups of each server that the traffic is shared between."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from fixserve_compat import Lab, LiveServer
from fixserve_compat.differential.routes import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    INPUT_TOKENS,
    MESSAGES,
    RESPONSES,
)
from fixserve_compat.differential.wire import KEY
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.mlx_vlm import serving as mlx_vlm


@dataclass(frozen=True)
class Setup:
    """A server's model and flags.

    `tenths` is its share of the requests. `routes` gives each route that takes a body its weight in
    the traffic. `kind` names the tiny model.
    """

    tenths: int
    serve: Callable[..., AbstractContextManager[LiveServer]]
    routes: Mapping[str, int]
    flags: tuple[object, ...] = ()
    kind: str | None = None

    def start(self, lab: Lab) -> AbstractContextManager[LiveServer]:
        kind = {"kind": self.kind} if self.kind else {}
        return self.serve(lab, *self.flags, gateway=True, **kind)


_THREE_APIS = {
    CHAT: 7,
    "/chat/completions": 1,
    COMPLETIONS: 2,
    MESSAGES: 3,
    RESPONSES: 3,
    COUNT_TOKENS: 1,
    INPUT_TOKENS: 1,
}
# A route that a server lacks has to be missing on both sides.
_MLX = {**_THREE_APIS, "/v1/embeddings": 1}
_LLAMA_CPP = {
    **_THREE_APIS,
    "/extras/tokenize": 1,
    "/extras/tokenize/count": 1,
    "/extras/detokenize": 1,
    "/v1/engines/copilot-codex/completions": 1,
}
_LLAMA_SERVER = {
    **_THREE_APIS,
    "/v1/embeddings": 1,
    "/completion": 2,
    "/infill": 1,
    "/tokenize": 1,
    "/detokenize": 1,
    "/apply-template": 1,
}
_EMBEDDINGS = {"/v1/embeddings": 2, "/embedding": 1, "/v1/rerank": 1}
_TOOLS = llama_server.TOOLS_FLAGS
_MLX_TOOLS = ("--chat-template", Path(_TOOLS[1]).read_text())

SETUPS = {
    "mlx-lm": (
        Setup(6, mlx_lm.serve, _MLX, _MLX_TOOLS, "dense"),
        Setup(4, mlx_lm.serve, _MLX, ("--allowed-origins", "http://other.test"), "hybrid"),
    ),
    "mlx-vlm": (Setup(10, mlx_vlm.serve, _MLX),),
    "llama-cpp": (
        Setup(5, llama_cpp.serve, _LLAMA_CPP, ("--logits_all", True), "dense"),
        Setup(4, llama_cpp.serve, _LLAMA_CPP, ("--api_key", KEY), "caller"),
        Setup(1, llama_cpp.serve, _EMBEDDINGS, ("--embedding", True), "dense"),
    ),
    "llama-server": (
        Setup(5, llama_server.serve, _LLAMA_SERVER, (*_TOOLS, "--api-key", KEY), "caller"),
        Setup(4, llama_server.serve, _LLAMA_SERVER, (), "hybrid"),
        Setup(1, llama_server.serve, _EMBEDDINGS, ("--embeddings", "--pooling", "mean"), "dense"),
    ),
}
