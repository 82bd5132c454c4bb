"""OpenAI's Responses. `request` turns one into a chat completion, and `writer` answers it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fixserve.errors import ApiError, ContextFullError
from fixserve.protocol.dialect import Dialect, Schemas
from fixserve.protocol.events import Event, Finish, Reasoning, Text, ToolCall
from fixserve.protocol.openai import chat_request, image_part, parts_of, text_part, tool_call
from fixserve.protocol.paths import Body, Path, objects_in, text_of, without

_COUNTS = {
    ("input_tokens",): "prompt",
    ("input_tokens_details", "cached_tokens"): "cached",
    ("output_tokens",): "generated",
    ("output_tokens_details", "reasoning_tokens"): "reasoning",
    ("total_tokens",): "total",
}
_ENDINGS = ("response.completed", "response.incomplete")
_CONTEXT_FULL = "Your input exceeds the context window of this model."


def items_of(body: Body) -> list[Any]:
    """Return a request's input as a list of items."""
    given = body["input"]
    return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)


class Responses(Dialect):
    """The dialect of /v1/responses."""

    is_chat = True
    names_events = True
    limit_names: ClassVar[Sequence[str]] = ("max_output_tokens",)
    counts: ClassVar[Mapping[Path, str]] = {
        (*outer, "usage", *path): kind
        for outer in ((), ("response",))
        for path, kind in _COUNTS.items()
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
            if item.get("type") == "function_call_output":
                result = _parts(item["output"])
                messages.append(
                    {"role": "tool", "tool_call_id": item["call_id"], "content": result}
                )
            elif item.get("role", "assistant") != "assistant":
                messages.append({"role": item["role"], "content": _parts(item["content"])})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": []})
                _add_to_turn(messages[-1], item)
        tools = body.get("tools") or ()
        functions: list[Body] = [without(t, "type") for t in tools if t.get("type") == "function"]
        return chat_request(body, messages, functions, body.get("reasoning"))

    def content(self, reply: Body) -> Iterator[Event]:
        kind = str(reply.get("type"))
        delta = reply.get("delta")
        if delta and kind == "response.output_text.delta":
            yield Text(delta)
        elif delta and kind == "response.reasoning_text.delta":
            yield Reasoning(delta)
        elif delta and kind == "response.function_call_arguments.delta":
            yield ToolCall(None, arguments=delta)
        elif kind.endswith(".done"):
            yield Finish()
        elif kind in _ENDINGS and reply.get("response"):
            yield from _content_of(reply["response"], with_text=False)
        elif kind in _ENDINGS or "output" in reply:
            yield from _content_of(reply, with_text=True)

    def error_body(self, error: ApiError) -> dict[str, Any]:
        found = error.body()["error"]
        if isinstance(error, ContextFullError):
            full = ContextFullError(error.prompt_tokens, error.context_size, "input")
            found |= {"message": f"{_CONTEXT_FULL} {full}", "param": "input"}
        return {"error": found}

    def error_event(self, error: ApiError) -> bytes:
        return self.encode({**self.error_as_event(error), "sequence_number": 0})

    def error_as_event(self, error: ApiError) -> dict[str, Any]:
        """Return an error's event. The API has its fields on top, and SDKs look under `error`."""
        body = self.error_body(error)
        return {**body["error"], **body, "type": "error"}


def _add_to_turn(turn: dict[str, Any], item: Body) -> None:
    """Add an output item to the assistant's message, which holds all of one turn."""
    if item.get("type") == "function_call":
        call = tool_call(item["call_id"], item["name"], item["arguments"])
        turn.setdefault("tool_calls", []).append(call)
    elif item.get("type") == "reasoning":
        turn["reasoning_content"] = text_of(item.get("content"))
    else:
        turn["content"] += parts_of(_parts(item["content"]))


def _parts(content: Any) -> str | list[Body]:
    return [_part(part) for part in content] if isinstance(content, list) else content or ""


def _part(part: Body) -> Body:
    is_image = part.get("type") == "input_image"
    return image_part(part["image_url"]) if is_image else text_part(part.get("text", ""))


def _content_of(response: Body, *, with_text: bool) -> Iterator[Event]:
    """Yield what a finished response says. Its stream has told the text already."""
    for index, item in enumerate(objects_in(response.get("output"))):
        if item.get("type") == "function_call":
            yield ToolCall(index, item["name"], item["arguments"])
        elif with_text and (text := text_of(item.get("content"))):
            yield Reasoning(text) if item.get("type") == "reasoning" else Text(text)
    yield Finish("length" if response.get("status") == "incomplete" else "stop")
