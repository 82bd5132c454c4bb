"""OpenAI's completions and chat completions."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fixserve.protocol.dialect import Dialect, Schemas
from fixserve.protocol.events import Event, Finish, Reasoning, Text, ToolCall, Usage
from fixserve.protocol.paths import Body, Path, at, objects_in
from fixserve.protocol.sse import DONE


def usage_object(usage: Usage) -> dict[str, Any]:
    prompt, generated = usage.prompt or 0, usage.generated or 0
    told: dict[str, Any] = {"prompt_tokens": prompt, "completion_tokens": generated}
    told["total_tokens"] = prompt + generated
    if usage.cached is not None:
        told["prompt_tokens_details"] = {"cached_tokens": usage.cached}
    return told


def wants_usage(body: Body) -> bool:
    """Whether a stream is to end with its counts."""
    return bool(at(body, ("stream_options", "include_usage")))


class Completions(Dialect):
    limit_names: ClassVar[Sequence[str]] = ("max_completion_tokens", "max_tokens")
    counts: ClassVar[Mapping[Path, str]] = {
        ("usage", "prompt_tokens"): "prompt",
        ("usage", "prompt_tokens_details", "cached_tokens"): "cached",
        ("usage", "completion_tokens"): "generated",
        ("usage", "total_tokens"): "total",
    }

    def content(self, reply: Body) -> Iterator[Event]:
        for choice in objects_in(reply.get("choices")):
            index = choice.get("index", 0)
            message = choice.get("delta") or choice.get("message") or {}
            if reasoning := message.get("reasoning_content") or message.get("reasoning"):
                yield Reasoning(reasoning, index)
            if text := message.get("content") or choice.get("text"):
                yield Text(text, index)
            for number, call in enumerate(objects_in(message.get("tool_calls"))):
                name, arguments = (at(call, ("function", key)) for key in ("name", "arguments"))
                place, identifier = call.get("index", number), call.get("id") or ""
                yield ToolCall(place, name or "", arguments or "", index, identifier)
            if reason := choice.get("finish_reason"):
                yield Finish(reason, index)


class Chat(Completions):
    is_chat = True

    def schemas(self, body: Body) -> Schemas:
        yield None, ("response_format", "schema")
        yield None, ("response_format", "json_schema", "schema")
        for index, tool in enumerate(objects_in(body.get("tools"))):
            if isinstance(tool.get("function"), dict):
                yield str(tool["function"].get("name")), ("tools", index, "function", "parameters")

    def prefilled(self, body: Body, reasoning: str, content: str) -> Body | None:
        message = {"role": "assistant", "content": content}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        return {**body, "messages": [*body["messages"], message]}

    def written(
        self, body: Body, seen: Sequence[Body], text: str, usage: Usage, cut: bool
    ) -> list[bytes]:
        own = {"id": f"chatcmpl-{secrets.token_hex(16)}", "created": int(time.time())}
        common = own | {"model": body.get("model", "")}
        common |= {name: seen[0][name] for name in common} if seen else {}
        ending = {"index": 0, "finish_reason": "length" if cut else "stop"}
        message, used = {"role": "assistant", "content": text}, {"usage": usage_object(usage)}
        if not body.get("stream"):
            whole = {"object": "chat.completion", "choices": [ending | {"message": message}]}
            return [json.dumps(whole | used | common).encode()]
        delta = {"content": text} if seen else message
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "finish_reason": None, "delta": delta}]},
            {"choices": [ending | {"delta": {}}]},
            *[{"choices": [], **used}] * wants_usage(body),
        ]
        common["object"] = "chat.completion.chunk"
        return [*(self.encode(chunk | common) for chunk in chunks), DONE]


def tool_call(identifier: str, name: str, arguments: str) -> Body:
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def text_part(text: str) -> Body:
    return {"type": "text", "text": text}


def image_part(url: str) -> Body:
    return {"type": "image_url", "image_url": {"url": url}}


def parts_of(content: Any) -> list[Body]:
    """A message's content as a list of parts."""
    return content if isinstance(content, list) else [text_part(content)] if content else []


def chat_request(body: Body, messages: list[Any], functions: list[Body], reasoning: Any) -> Body:
    """`body` is the request in another dialect, and `reasoning` its object with an effort."""
    chat = {"messages": messages, "chat_template_kwargs": body.get("chat_template_kwargs") or {}}
    if effort := (reasoning or {}).get("effort") or body.get("reasoning_effort"):
        chat["reasoning_effort"] = effort
    tools = [{"type": "function", "function": function} for function in functions]
    return chat | ({"tools": tools} if tools else {})
