"""Changes to the content of single messages, and to the calls in them."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fixserve.protocol.openai import parts_of, text_part
from fixserve.protocol.paths import Body, at

Message = Body
INSTRUCTIONS = ("system", "developer")
NO_IMAGE = "[An image was left out, because this model cannot see images.]"
_IMAGE_FOLLOWS = "[The image follows.]"
_IMAGES = ("image_url", "input_image", "image")
# The kinds of parts that are text, each with the field that holds it.
_TEXTS = dict.fromkeys(("text", "input_text", "output_text"), "text")
_TEXTS |= {"refusal": "refusal", "tool_reference": "tool_name"}
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class CallStyle:
    """How a template wants calls. Mistral's insist on ids of nine letters or digits.

    "quoted" arguments are for a server that parses them once, before a template that wants text.
    """

    arguments: Literal["as given", "object", "text", "quoted"] = "as given"
    short_ids: bool = False
    named_results: bool = False

    @staticmethod
    def short_id(given: object) -> str:
        if not _SHORT_ID.fullmatch(str(given)):
            return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
        return str(given)

    def call(self, call: Body) -> Body:
        arguments = call["function"]["arguments"]
        if self.arguments == "object" and isinstance(arguments, str):
            arguments = json.loads(arguments)
        elif self.arguments in ("text", "quoted"):
            arguments = as_text(arguments)
            arguments = json.dumps(arguments) if self.arguments == "quoted" else arguments
        call = {**call, "function": {**call["function"], "arguments": arguments}}
        return {**call, "id": self.short_id(call.get("id"))} if self.short_ids else call

    def result(self, message: Message, name: str) -> Message:
        if self.short_ids:
            message = {**message, "tool_call_id": self.short_id(message.get("tool_call_id"))}
        return {"name": name, **message} if self.named_results else message


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def calls_of(message: Message) -> list[Body]:
    return message.get("tool_calls") or [] if message["role"] == "assistant" else []


def is_well_formed(messages: object) -> bool:
    """Any other history is left for the server to refuse."""
    return isinstance(messages, list) and all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(content := message.get("content"), (str, list, type(None)))
        and all(isinstance(part, dict) for part in parts_of(content))
        and isinstance(calls := calls_of(message), list)
        and all(isinstance(at(call, ("function", "name")), str) for call in calls)
        for message in messages
    )


def is_cut(arguments: object) -> bool:
    """Whether a call's arguments are anything but a JSON object, as when they broke off."""
    try:
        value = json.loads(arguments, parse_constant=int) if type(arguments) is str else arguments
    except (ValueError, RecursionError):
        return True
    return not isinstance(value, dict)


def whole_arguments(arguments: object) -> Any:
    """Cut arguments become the text of one argument, so that the model sees what it wrote."""
    if not is_cut(arguments):
        return arguments
    return "{}" if arguments in (None, "") else as_text({"arguments": as_text(arguments)})


def with_whole_arguments(message: Message) -> Message:
    if not any(is_cut(call["function"].get("arguments")) for call in calls_of(message)):
        return message
    functions = (call["function"] for call in calls_of(message))
    whole = ({**f, "arguments": whole_arguments(f.get("arguments"))} for f in functions)
    calls = [{**call, "function": f} for call, f in zip(calls_of(message), whole, strict=True)]
    return {**message, "tool_calls": calls}


def calls_as_text(message: Message) -> Message:
    """For a template that has no place for them."""
    functions = (call["function"] for call in calls_of(message))
    lines = (f"{f['name']}({as_text(f.get('arguments') or '')})" for f in functions)
    parts = [*parts_of(message.get("content")), *map(text_part, lines)]
    return {**without(message, "tool_calls"), "content": joined(parts, "\n")}


def without(message: Message, *names: str) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name not in names}


def text_in(part: Body) -> str | None:
    text = part.get(_TEXTS.get(str(part.get("type")), ""))
    return text if isinstance(text, str) else None


def with_text(part: Body, text: str) -> Body:
    """Return a part that holds text, with other text in it."""
    return {**part, _TEXTS[part["type"]]: text}


def with_reasoning(message: Message, blank: str | None) -> Message:
    """Give an assistant's message the field of reasoning, for a template that insists on it."""
    if blank is None or message["role"] != "assistant":
        return message
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    has_reasoning = reasoning and isinstance(reasoning, str)
    return {**message, "reasoning_content": reasoning if has_reasoning else blank}


def joined(content: Any, separator: str) -> Any:
    """Parts as one string, if all are text."""
    if not isinstance(content, list) or None in (texts := [*map(text_in, content)]):
        return content
    return separator.join(filter(None, texts))


def with_plain_parts(message: Message) -> Message:
    """Clients also send the text parts of other APIs."""
    parts = parts_of(message.get("content"))
    if all(p.get("type") in ("text", "tool_reference") or text_in(p) is None for p in parts):
        return message
    plain = (part if (text := text_in(part)) is None else text_part(text) for part in parts)
    return {**message, "content": [*plain]}


def _images_in(message: Message) -> list[Body]:
    return [part for part in parts_of(message.get("content")) if part.get("type") in _IMAGES]


def _with_notes(message: Message, note: str) -> Message:
    parts = (text_part(note) if p.get("type") in _IMAGES else p for p in message["content"])
    return {**message, "content": joined([*parts], "\n")}


def has_images(messages: Sequence[Message], roles: Collection[str]) -> bool:
    return any(message["role"] in roles and _images_in(message) for message in messages)


def without_images(messages: Sequence[Message], roles: Collection[str]) -> list[Message]:
    """A note takes each one's place. An agent cannot take back what a tool has returned."""
    return [_with_notes(m, NO_IMAGE) if has_images([m], roles) else m for m in messages]


def with_images_from_the_user(messages: Sequence[Message]) -> Iterator[Message]:
    """For a server that looks for images only there. They follow the results that held them."""
    images: list[Body] = []
    for message in messages:
        if images and message["role"] != "tool":
            yield {"role": "user", "content": images}
            images = []
        if message["role"] == "tool" and (found := _images_in(message)):
            images += found
            message = _with_notes(message, _IMAGE_FOLLOWS)
        yield message
    if images:
        yield {"role": "user", "content": images}
