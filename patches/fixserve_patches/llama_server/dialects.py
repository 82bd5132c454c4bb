"""The APIs in which llama-server generates text, as far as the fixes have to read them."""

import copy
import json
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, ClassVar, Literal, NamedTuple

from fixserve import ApiError
from fixserve.gateway import sse
from fixserve_patches.llama_server.conversion import anthropic_as_chat, responses_as_chat

Body = Mapping[str, Any]
Path = tuple[str | int, ...]


class Part(NamedTuple):
    """A piece of a reply. `owner` tells choices apart, or for a call and its name, the calls."""

    kind: Literal["content", "reasoning", "name", "call", "fragment", "end"]
    text: str
    owner: object = 0


def at(node: Any, path: Path) -> Any:
    try:
        return reduce(getitem, path, node)
    except (KeyError, TypeError):
        return None


def replaced(node: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    changed = copy.copy(node)
    changed[path[0]] = replaced(node[path[0]], path[1:], value)
    return changed


def _some(kind: Any, text: object, index: object = 0) -> list[Part]:
    return [Part(kind, text, index)] if isinstance(text, str) and text else []


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


class Dialect:
    """llama.cpp's own. `limit_names` are in the order in which the server looks for them."""

    limit_names: ClassVar[tuple[str, ...]] = ("n_predict", "max_completion_tokens", "max_tokens")
    takes_seed = True
    # Whether the server's own fields, such as `lora`, reach it on this route.
    passes_on_fields = True
    is_chat = False
    counted_at = ""

    def parts(self, reply: Body) -> Iterator[Part]:
        """Of one event, or of a whole reply. An `end` says "length" if the limit cut it."""
        yield from _some("content", reply.get("content"), reply.get("index", 0))
        if reply.get("stop"):
            yield Part("end", "length" if reply.get("stop_type") == "limit" else "stop")

    def as_chat(self, body: Body) -> Body:
        """The same request for /apply-template. Only for a dialect that `is_chat`."""
        return body

    def prefilled(self, body: Body, reasoning: str, content: str) -> Body | None:
        """The request with the start of its reply. Only for a dialect that `is_chat`."""
        message = {"role": "assistant", "content": content}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        return {**body, "messages": [*body["messages"], message]}

    def schemas(self, body: Body) -> Iterator[tuple[str | None, Path]]:
        """Where a schema may stand, with the name of its tool or None for the reply's."""
        yield None, ("json_schema",)

    def error_event(self, error: ApiError) -> bytes:
        return sse.encode(error.body())

    def limit(self, body: Body) -> int | None:
        given = (body.get(name) for name in self.limit_names)
        limit = next((value for value in given if isinstance(value, (int, float))), -1)
        return int(limit) if 0 <= limit < 2**31 else None

    def limited(self, body: Body, limit: int) -> Body:
        names = [name for name in self.limit_names if name in body] or self.limit_names[:1]
        return {**body, **dict.fromkeys(names, limit)}


class Completions(Dialect):
    def parts(self, reply: Body) -> Iterator[Part]:
        for choice in _listed(reply.get("choices")):
            index = choice.get("index", 0)
            message = choice.get("delta") or choice.get("message") or {}
            yield from _some("reasoning", message.get("reasoning_content"), index)
            yield from _some("content", message.get("content") or choice.get("text"), index)
            for number, call in enumerate(_listed(message.get("tool_calls"))):
                which, function = (index, call.get("index", number)), call.get("function", {})
                yield from _some("name", function.get("name"), which)
                yield from _some("call", function.get("arguments"), which)
            yield from _some("end", choice.get("finish_reason"), index)


class Chat(Completions):
    is_chat = True

    def schemas(self, body: Body) -> Iterator[tuple[str | None, Path]]:
        yield from super().schemas(body)
        yield None, ("response_format", "schema")
        yield None, ("response_format", "json_schema", "schema")
        for index, tool in enumerate(_listed(body.get("tools"))):
            if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
                yield str(tool["function"].get("name")), ("tools", index, "function", "parameters")


class _Typed(Dialect):
    """A dialect whose events are named, and whose tools hold their schema themselves."""

    is_chat = True
    schema_name: ClassVar[str]

    def schemas(self, body: Body) -> Iterator[tuple[str | None, Path]]:
        for index, tool in enumerate(_listed(body.get("tools"))):
            if isinstance(tool, dict):
                yield str(tool.get("name")), ("tools", index, self.schema_name)

    def error_event(self, error: ApiError) -> bytes:
        return sse.encode({"type": "error", **error.body()}, named=True)


class Anthropic(_Typed):
    limit_names = ("max_tokens",)
    takes_seed = passes_on_fields = False
    schema_name = "input_schema"
    counted_at = "/v1/messages/count_tokens"

    def parts(self, reply: Body) -> Iterator[Part]:
        delta, index = reply.get("delta") or {}, reply.get("index")
        yield from _some("reasoning", delta.get("thinking"))
        yield from _some("content", delta.get("text"))
        yield from _some("name", (reply.get("content_block") or {}).get("name"), index)
        yield from _some("call", delta.get("partial_json"), index)
        for index, block in enumerate(_listed(reply.get("content"))):
            yield from _some("content", block.get("text"))
            if block.get("type") == "tool_use":
                yield Part("name", block["name"], index)
                yield Part("call", json.dumps(block["input"]), index)
        reason = delta.get("stop_reason") or reply.get("stop_reason")
        if reason or reply.get("type") == "content_block_stop":
            yield Part("end", "length" if reason == "max_tokens" else "stop")

    def as_chat(self, body: Body) -> Body:
        return anthropic_as_chat(body)

    def prefilled(self, body: Body, reasoning: str, content: str) -> Body | None:
        return None if reasoning else super().prefilled(body, reasoning, content)

    def limit(self, body: Body) -> int | None:
        return super().limit({"max_tokens": 4096, **body})


class Responses(_Typed):
    limit_names = ("max_output_tokens",)
    schema_name = "parameters"
    counted_at = "/v1/responses/input_tokens"
    _DELTAS: ClassVar[dict[str, str]] = {
        "response.output_text.delta": "content",
        "response.reasoning_text.delta": "reasoning",
        "response.function_call_arguments.delta": "fragment",
    }

    def parts(self, reply: Body) -> Iterator[Part]:
        kind = str(reply.get("type"))
        if kind in self._DELTAS:
            yield from _some(self._DELTAS[kind], reply.get("delta"))
        for index, item in enumerate(_listed(reply.get("response", reply).get("output"))):
            if item.get("type") == "message" and "response" not in reply:
                for block in _listed(item.get("content")):
                    yield from _some("content", block.get("text"))
            if item.get("type") == "function_call":
                yield Part("name", item["name"], index)
                yield Part("call", item["arguments"], index)
        if kind.endswith(".done") or "output" in reply.get("response", reply):
            yield Part("end", "stop")

    def as_chat(self, body: Body) -> Body:
        return responses_as_chat(body)

    def schemas(self, body: Body) -> Iterator[tuple[str | None, Path]]:
        yield None, ("text", "format", "schema")
        yield from super().schemas(body)

    def prefilled(self, body: Body, reasoning: str, content: str) -> Body | None:
        if reasoning:
            return None
        asked = body["input"]
        items = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        text = [{"type": "output_text", "text": content}]
        return {
            **body,
            "input": [*items, {"type": "message", "role": "assistant", "content": text}],
        }


DIALECTS: dict[str, Dialect] = {
    **dict.fromkeys(("/completion", "/completions", "/infill"), Dialect()),
    "/v1/completions": Completions(),
    **dict.fromkeys(("/chat/completions", "/v1/chat/completions"), Chat()),
    "/v1/messages": Anthropic(),
    **dict.fromkeys(("/responses", "/v1/responses"), Responses()),
}
