"""The servers, models and turns of a chat on which checkpoints are measured."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fixserve_compat import Lab, LiveServer, Reply
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.workloads import chats
from fixserve_compat.workloads.requests import require

SHORT = 800
LONG = 8000
_CONTEXT = 9000
_TURN_TOKENS = 270


@dataclass(frozen=True)
class Setup:
    """A server with a kind of tiny model.

    `recomputing` names the scenes that are to be ten times sooner in a long chat. `extra` are more
    fields for each request. `tight_budget` is too few bytes for a long chat's checkpoints.
    """

    server: str
    kind: str
    recomputing: tuple[str, ...]
    extra: dict[str, Any] = field(default_factory=dict)
    tight_budget: int = 6_000_000

    def serve(self, lab: Lab, **options: Any) -> AbstractContextManager[LiveServer]:
        options = {"kind": self.kind, "gateway": True, "fresh": True, **options}
        if self.server == "mlx-lm":
            return mlx_lm.serve(lab, **options)
        if self.server == "llama-cpp":
            return llama_cpp.serve(lab, "--n_ctx", _CONTEXT, **options)
        return llama_server.serve(lab, "--metrics", "-np", 1, context=_CONTEXT, **options)

    def ask(self, messages: chats.Messages, server: LiveServer) -> Reply:
        server.timeout = 1200
        # With a single token nothing generated would enter the cache, as it does in a real chat.
        return require(server.chat(messages, max_tokens=2, temperature=0, **self.extra))


_ALL = ("next turn", "regenerate", "edit", "switch back", "new chat")
SETUPS = {
    "mlx-lm-hybrid": Setup("mlx-lm", "hybrid", ("edit",)),
    "mlx-lm-hybrid-single": Setup("mlx-lm", "hybrid", _ALL, {"seed": 1}),
    "mlx-lm-sliding": Setup("mlx-lm", "sliding", ("edit",)),
    "mlx-lm-sliding-single": Setup("mlx-lm", "sliding", _ALL, {"seed": 1}),
    "llama-cpp-hybrid": Setup("llama-cpp", "hybrid", _ALL, tight_budget=150_000),
    "llama-cpp-sliding": Setup("llama-cpp", "sliding", ("switch back",)),
    "llama-server-hybrid": Setup("llama-server", "hybrid", ()),
    "llama-server-sliding": Setup("llama-server", "sliding", ()),
}

Step = tuple[str | None, chats.Messages]


def script(tokens: int) -> list[Step]:
    """Return the requests for a context of about that size. One with no name sets a scene up."""
    # A tenth is the system prompt. A turn has about 240 tokens, and every third a tool's result.
    turns = round(0.89 * tokens / _TURN_TOKENS)
    chat = partial(chats.history, system=tokens * 17 // 160, size=112)
    long_system = partial(chats.history, 1, system=tokens)
    return [
        (None, [{"role": "user", "content": "Warm up. " * 30}]),
        ("cold", chat(turns)),
        ("next turn", chat(turns + 1)),
        ("regenerate", chat(turns + 1)),
        (None, chats.history(2, system=7)),
        ("switch back", chat(turns + 2)),
        ("edit", chats.edited(chat(turns), "user", max(turns - 2, 2))),
        (None, long_system(topic="First")),
        ("new chat", long_system(topic="Other")),
    ]
