"""OpenAI's completions and chat completions, which every server speaks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fixserve.protocol.dialect import Dialect, Schemas
from fixserve.protocol.events import Event, Finish, Reasoning, Text, ToolCall, Usage
from fixserve.protocol.paths import Body, Path, at, objects_in

CHAT_ROUTE = "/v1/chat/completions"


def usage_object(usage: Usage) -> dict[str, Any]:
    """Return token counts as the `usage` of a completion."""
    prompt = usage.prompt or 0
    generated = usage.generated or 0
    told: dict[str, Any] = {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
    }
    if usage.cached is not None:
        told["prompt_tokens_details"] = {"cached_tokens": usage.cached}
    return told


def with_reasoning_tokens(reply: Body, count: int) -> Body:
    """Return a reply or an event with this count in its usage, if it has one."""
    usage = reply.get("usage")
    if not (isinstance(usage, dict) and type(usage.get("completion_tokens")) is int):
        return reply
    told = {"reasoning_tokens": min(count, usage["completion_tokens"])}
    details = {**(usage.get("completion_tokens_details") or {}), **told}
    return {**reply, "usage": {**usage, "completion_tokens_details": details}}


def wants_usage(body: Body) -> bool:
    """Return whether a stream is to end with its token counts."""
    return bool(at(body, ("stream_options", "include_usage")))


class Completions(Dialect):
    """The completion of a prompt."""

    limit_names: ClassVar[Sequence[str]] = ("max_completion_tokens", "max_tokens")
    counts: ClassVar[Mapping[Path, str]] = {
        ("usage", "prompt_tokens"): "prompt",
        ("usage", "prompt_tokens_details", "cached_tokens"): "cached",
        ("usage", "completion_tokens"): "generated",
        ("usage", "completion_tokens_details", "reasoning_tokens"): "reasoning",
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
                yield ToolCall(
                    index=call.get("index", number),
                    name=at(call, ("function", "name")) or "",
                    arguments=at(call, ("function", "arguments")) or "",
                    choice=index,
                    id=call.get("id") or "",
                )
            if reason := choice.get("finish_reason"):
                yield Finish(reason, index)


class Chat(Completions):
    """The completion of a chat. The gateway's steps see every chat in this dialect."""

    is_chat = True

    def schemas(self, body: Body) -> Schemas:
        yield None, ("response_format", "schema")
        yield None, ("response_format", "json_schema", "schema")
        for index, tool in enumerate(objects_in(body.get("tools"))):
            if isinstance(tool.get("function"), dict):
                yield str(tool["function"].get("name")), ("tools", index, "function", "parameters")


def prefilled(chat: Body, reasoning: str, content: str) -> Body:
    """Return a chat that ends with the start of the assistant's reply."""
    message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    return {**chat, "messages": [*chat["messages"], message]}


def prefill_of(chat: Body) -> str | None:
    """Return the text of the assistant's message that a chat ends with, or None if it has none."""
    last = objects_in(chat.get("messages"))[-1:]
    if not last or last[0].get("role") != "assistant":
        return None
    parts = objects_in(parts_of(last[0].get("content")))
    return "".join(part["text"] for part in parts if isinstance(part.get("text"), str))


def tool_call(identifier: str, name: str, arguments: str) -> Body:
    """Return a tool call, as a message lists it."""
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def named_tool(name: str) -> Body:
    """Return the `tool_choice` that asks for this tool."""
    return {"type": "function", "function": {"name": name}}


def schema_format(described: Body) -> Body:
    """Return the `response_format` for an object that has a `schema`, and perhaps a name."""
    fields = {name: value for name, value in described.items() if name != "type"}
    return {"type": "json_schema", "json_schema": {"name": "reply", **fields}}


def text_part(text: str) -> Body:
    """Return a text, as a part of a message's content."""
    return {"type": "text", "text": text}


def image_part(url: str) -> Body:
    """Return an image, as a part of a message's content."""
    return {"type": "image_url", "image_url": {"url": url}}


def parts_of(content: Any) -> list[Body]:
    """Return a message's content as a list of parts."""
    if isinstance(content, list):
        return content
    return [text_part(content)] if content else []


def chat_request(body: Body, messages: list[Any], functions: list[Body], reasoning: Any) -> Body:
    """Return all that decides the prompt of `body`, which is a request in another dialect.

    `reasoning` is that request's object with an effort, if it has one.
    """
    chat: dict[str, Any] = {"messages": messages}
    if options := body.get("chat_template_kwargs"):
        chat["chat_template_kwargs"] = options
    if effort := (reasoning or {}).get("effort") or body.get("reasoning_effort"):
        chat["reasoning_effort"] = effort
    if functions:
        chat["tools"] = [{"type": "function", "function": function} for function in functions]
    return chat
