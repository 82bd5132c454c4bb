"""OpenAI's responses."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fixserve.errors import ApiError, ContextFullError
from fixserve.protocol.dialect import Dialect, Schemas
from fixserve.protocol.events import Event, Finish, Reasoning, Text, ToolCall
from fixserve.protocol.openai import chat_request, image_part, parts_of, text_part, tool_call
from fixserve.protocol.paths import Body, Path, objects_in, text_of
from fixserve.protocol.sse import encode

_COUNTS = {("input_tokens",): "prompt", ("input_tokens_details", "cached_tokens"): "cached"}
_COUNTS |= {("output_tokens",): "generated", ("total_tokens",): "total"}
_ENDINGS = ("response.completed", "response.incomplete")
_CONTEXT_FULL = "Your input exceeds the context window of this model."


def items_of(body: Body) -> list[Any]:
    asked = body["input"]
    return [{"role": "user", "content": asked}] if isinstance(asked, str) else list(asked)


def _parts(content: Any) -> str | list[Body]:
    return [*map(_part, content)] if isinstance(content, list) else content or ""


def _part(part: Body) -> Body:
    is_image = part.get("type") == "input_image"
    return image_part(part["image_url"]) if is_image else text_part(part.get("text", ""))


def _input_parts(content: Any, kind: str = "input_text") -> list[Body]:
    return [
        {"type": "input_image", "image_url": part["image_url"]["url"]}
        if "image_url" in part
        else {"type": kind, "text": part["text"]}
        for part in parts_of(content)
    ]


def _as_items(turn: Body) -> Iterator[Body]:
    role, content, calls = turn["role"], turn.get("content"), turn.get("tool_calls") or ()
    if role == "tool":
        output = _input_parts(content) if isinstance(content, list) else content or ""
        yield {"type": "function_call_output", "call_id": turn["tool_call_id"], "output": output}
        return
    if reasoning := turn.get("reasoning_content"):
        thought = _input_parts(reasoning, "reasoning_text")
        yield {"type": "reasoning", "summary": [], "content": thought}
    if content or not (calls or reasoning):
        parts = _input_parts(content, "output_text" if role == "assistant" else "input_text")
        yield {"type": "message", "role": role, "content": parts or ""}
    for call in calls:
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


class Responses(Dialect):
    is_chat = names_events = True
    limit_names: ClassVar[Sequence[str]] = ("max_output_tokens",)
    counts: ClassVar[Mapping[Path, str]] = {
        (*outer, "usage", *path): _COUNTS[path] for outer in ((), ("response",)) for path in _COUNTS
    }

    def schemas(self, body: Body) -> Schemas:
        yield None, ("text", "format", "schema")
        for index, tool in enumerate(objects_in(body.get("tools"))):
            yield str(tool.get("name")), ("tools", index, "parameters")

    def as_chat(self, body: Body) -> Body:
        messages: list[dict[str, Any]] = []
        if body.get("instructions"):
            messages.append({"role": "system", "content": body["instructions"]})
        for item in items_of(body):
            kind = item.get("type", "message")
            if kind == "function_call_output":
                result = {"tool_call_id": item["call_id"], "content": _parts(item["output"])}
                messages.append({"role": "tool", **result})
            elif item.get("role", "assistant") != "assistant":
                messages.append({"role": item["role"], "content": _parts(item["content"])})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": []})
                if kind == "function_call":
                    call = tool_call(item["call_id"], item["name"], item["arguments"])
                    messages[-1].setdefault("tool_calls", []).append(call)
                elif kind == "reasoning":
                    messages[-1]["reasoning_content"] = text_of(item.get("content"))
                else:
                    messages[-1]["content"] += parts_of(_parts(item["content"]))
        functions: list[Body] = [
            {name: value for name, value in tool.items() if name != "type"}
            | {"strict": tool.get("strict", True)}
            for tool in body.get("tools") or ()
            if tool.get("type") == "function"
        ]
        return chat_request(body, messages, functions, body.get("reasoning"))

    def with_messages(self, body: Body, messages: Sequence[Body]) -> Body:
        others = {name: value for name, value in body.items() if name != "instructions"}
        return others | {"input": [item for turn in messages for item in _as_items(turn)]}

    def prefilled(self, body: Body, reasoning: str, content: str) -> Body | None:
        text = [{"type": "output_text", "text": content}]
        message = {"type": "message", "role": "assistant", "content": text}
        return None if reasoning else {**body, "input": [*items_of(body), message]}

    def content(self, reply: Body) -> Iterator[Event]:
        kind, delta, response = str(reply.get("type")), reply.get("delta"), reply.get("response")
        if delta and kind == "response.output_text.delta":
            yield Text(delta)
        elif delta and kind == "response.reasoning_text.delta":
            yield Reasoning(delta)
        elif delta and kind == "response.function_call_arguments.delta":
            yield ToolCall(None, arguments=delta)
        elif kind.endswith(".done"):
            yield Finish()
        elif kind in _ENDINGS or "output" in reply:
            whole = response or reply
            for index, item in enumerate(objects_in(whole.get("output"))):
                if item.get("type") == "function_call":
                    yield ToolCall(index, item["name"], item["arguments"])
                elif not response and (text := text_of(item.get("content"))):
                    yield Reasoning(text) if item.get("type") == "reasoning" else Text(text)
            yield Finish("length" if whole.get("status") == "incomplete" else "stop")

    def error_body(self, error: ApiError) -> dict[str, Any]:
        found = error.body()["error"]
        if isinstance(error, ContextFullError):
            full = ContextFullError(error.prompt_tokens, error.context_size, "input")
            found |= {"message": f"{_CONTEXT_FULL} {full}", "param": "input"}
        return {"error": found}

    def error_event(self, error: ApiError) -> bytes:
        """The API has these fields on the event, and its clients look for them under `error`."""
        body = self.error_body(error)
        return encode({**body["error"], **body, "type": "error", "sequence_number": 0}, named=True)
