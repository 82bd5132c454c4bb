"""The routes on which llama-server generates text, and what it adds to their dialects.

Its own routes for Messages and Responses are not among them, since the edge makes chats of those.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from fixserve.protocol import openai
from fixserve.protocol.dialect import Dialect, Schemas
from fixserve.protocol.events import Event, Finish, Text
from fixserve.protocol.paths import Body, Path

_OWN_COUNTS: dict[Path, str] = {
    ("timings", "cache_n"): "cached",
    ("timings", "prompt_n"): "computed",
    ("timings", "predicted_n"): "generated",
    ("prompt_progress", "total"): "prompt",
    ("prompt_progress", "cache"): "cached",
}
_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")

# In the reply to a chat with this field, calls come as text. The gateway reads them there.
HAS_FREE_CALLS = "fixserve_has_free_calls"

RENDER_ROUTE = "/apply-template"
COUNT_ROUTE = "/v1/chat/completions/input_tokens"


class Native(Dialect):
    """The dialect of the server's own /completion and /infill."""

    limit_names: ClassVar[Sequence[str]] = _LIMITS
    counts: ClassVar[Mapping[Path, str]] = {
        **_OWN_COUNTS,
        ("tokens_evaluated",): "prompt",
        ("tokens_predicted",): "generated",
    }

    def content(self, reply: Body) -> Iterable[Event]:
        if text := reply.get("content"):
            yield Text(text, reply.get("index", 0))
        if reply.get("stop"):
            yield Finish("length" if reply.get("stop_type") == "limit" else "stop")

    def schemas(self, body: Body) -> Schemas:
        yield None, ("json_schema",)


class Completions(openai.Completions):
    """OpenAI's completions, with the server's own limits, counts and schema."""

    limit_names: ClassVar[Sequence[str]] = _LIMITS
    counts: ClassVar[Mapping[Path, str]] = {**_OWN_COUNTS, **openai.Completions.counts}

    def schemas(self, body: Body) -> Schemas:
        yield None, ("json_schema",)
        yield from super().schemas(body)


class Chat(Completions, openai.Chat):
    """OpenAI's chat completions, with the same additions."""


CHAT = Chat()
DIALECTS: dict[str, Dialect] = {
    **dict.fromkeys(("/completion", "/completions", "/infill"), Native()),
    "/v1/completions": Completions(),
    **dict.fromkeys(("/chat/completions", "/v1/chat/completions"), CHAT),
}


def renders_a_chat(route: str) -> bool:
    """Return whether a route takes a chat completion, if only to render or to count its prompt."""
    return route == RENDER_ROUTE or DIALECTS.get(route.removesuffix("/input_tokens")) is CHAT


def is_progress(event: bytes) -> bool:
    """Return whether an event only tells how far the prefill is."""
    return event.find(b'"prompt_progress"') >= 0
