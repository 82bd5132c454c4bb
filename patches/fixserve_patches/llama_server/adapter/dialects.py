"""The routes on which llama-server generates text, and what it adds to their dialects."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from fixserve.protocol import anthropic, openai, responses
from fixserve.protocol.dialect import Dialect, Schemas
from fixserve.protocol.events import Event, Finish, Text
from fixserve.protocol.paths import Body, Path, text_of

_TIMINGS: dict[Path, str] = {("timings", "cache_n"): "cached", ("timings", "prompt_n"): "computed"}
_TIMINGS["timings", "predicted_n"] = "generated"
_TOKENS: dict[Path, str] = {("tokens_evaluated",): "prompt", ("tokens_predicted",): "generated"}
_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")
# Claude Code stamps each request, and the server holds the stamp still.
_BILLING_STAMP = re.compile(r"\A(x-anthropic-billing-header:(?:(?!cch=).){0,999}cch=).{5};", re.S)


class Route(Dialect):
    """A dialect as this server speaks it. `counted_at` is the route that counts its prompt."""

    # Whether the server's own fields, such as `seed` and `lora`, reach it on this route.
    passes_on_fields = True
    counted_at = ""


class Native(Route):
    limit_names: ClassVar[Sequence[str]] = _LIMITS
    counts: ClassVar[Mapping[Path, str]] = {**_TIMINGS, **_TOKENS}

    def content(self, reply: Body) -> Iterable[Event]:
        if text := reply.get("content"):
            yield Text(text, reply.get("index", 0))
        if reply.get("stop"):
            yield Finish("length" if reply.get("stop_type") == "limit" else "stop")

    def schemas(self, body: Body) -> Schemas:
        yield None, ("json_schema",)


class Completions(openai.Completions, Route):
    limit_names: ClassVar[Sequence[str]] = _LIMITS
    counts: ClassVar[Mapping[Path, str]] = {**_TIMINGS, **openai.Completions.counts}

    def schemas(self, body: Body) -> Schemas:
        yield None, ("json_schema",)
        yield from super().schemas(body)


class Chat(Completions, openai.Chat):
    pass


def _with_joined_result(message: Body) -> Body:
    parts = message["content"] if message.get("role") == "tool" else None
    is_text = isinstance(parts, list) and all(part["type"] == "text" for part in parts)
    return {**message, "content": text_of(parts)} if is_text else message


class Anthropic(anthropic.Anthropic, Route):
    passes_on_fields = False
    counted_at = "/v1/messages/count_tokens"

    def as_chat(self, body: Body) -> Body:
        if (system := body.get("system")) is not None:
            texts = [system] if isinstance(system, str) else [text_of([part]) for part in system]
            body = {**body, "system": "".join(_BILLING_STAMP.sub(r"\1fffff;", t) for t in texts)}
        chat = super().as_chat(body)
        messages = [*map(_with_joined_result, chat["messages"])]
        return {**chat, "messages": messages, **(body.get("extra_params") or {})}

    def limit(self, body: Body) -> int | None:
        return super().limit({"max_tokens": 4096, **body})


class Responses(responses.Responses, Route):
    counted_at = "/v1/responses/input_tokens"
    counts: ClassVar[Mapping[Path, str]] = {**_TIMINGS, **responses.Responses.counts}


DIALECTS: dict[str, Route] = {
    **dict.fromkeys(("/completion", "/completions", "/infill"), Native()),
    "/v1/completions": Completions(),
    **dict.fromkeys(("/chat/completions", "/v1/chat/completions"), Chat()),
    "/v1/messages": Anthropic(),
    **dict.fromkeys(("/responses", "/v1/responses"), Responses()),
}
