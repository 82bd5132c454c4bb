"""The set-ups of each server that the traffic is shared between."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from fixserve_compat import Lab, LiveServer
from fixserve_compat.differential.wire import KEY
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.mlx_vlm import serving as mlx_vlm


@dataclass(frozen=True)
class Stage:
    """`share` is its part of the requests, in tenths. `routes` take a body."""

    share: int
    serve: Callable[..., AbstractContextManager[LiveServer]]
    routes: Sequence[str]
    flags: Sequence[object] = ()
    kind: str | None = None

    def start(self, lab: Lab) -> AbstractContextManager[LiveServer]:
        kind = {"kind": self.kind} if self.kind else {}
        return self.serve(lab, *self.flags, gateway=True, **kind)


CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# A route that a server lacks has to be missing on both sides.
_OPENAI = (*[CHAT] * 6, *[COMPLETIONS] * 2, "/chat/completions", "/v1/embeddings")
_OTHER_APIS = (
    *["/v1/messages", "/v1/responses"] * 2,
    *("/v1/messages/count_tokens", "/v1/responses/input_tokens"),
)
_EXTRAS = ("/extras/tokenize", "/extras/tokenize/count", "/extras/detokenize")
_NATIVE = ("/completion", "/completion", "/infill", "/tokenize", "/detokenize", "/apply-template")
_EMBEDDINGS = ("/v1/embeddings", "/v1/embeddings", "/embedding", "/v1/rerank")
_LLAMA_SERVER = (*_OPENAI, *_OTHER_APIS, *_NATIVE)
_LLAMA_CPP = (*_OPENAI[:-1], *_EXTRAS, "/v1/engines/copilot-codex/completions")
_TOOLS = llama_server.TOOLS_FLAGS
_MLX_TOOLS = ("--chat-template", Path(_TOOLS[1]).read_text())

STAGES = {
    "mlx-lm": (
        Stage(6, mlx_lm.serve, _OPENAI, _MLX_TOOLS, "dense"),
        Stage(4, mlx_lm.serve, _OPENAI, ("--allowed-origins", "http://other.test"), "hybrid"),
    ),
    "mlx-vlm": (Stage(10, mlx_vlm.serve, (*_OPENAI, *_OTHER_APIS)),),
    "llama-cpp": (
        Stage(5, llama_cpp.serve, _LLAMA_CPP, ("--logits_all", True), "dense"),
        Stage(4, llama_cpp.serve, _LLAMA_CPP, ("--api_key", KEY), "caller"),
        Stage(1, llama_cpp.serve, _EMBEDDINGS, ("--embedding", True), "dense"),
    ),
    "llama-server": (
        Stage(5, llama_server.serve, _LLAMA_SERVER, (*_TOOLS, "--api-key", KEY), "caller"),
        Stage(4, llama_server.serve, _LLAMA_SERVER, (), "hybrid"),
        Stage(1, llama_server.serve, _EMBEDDINGS, ("--embeddings", "--pooling", "mean"), "dense"),
    ),
}
