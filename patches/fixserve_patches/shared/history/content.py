"""Changes to the content of single messages, and to the calls in them."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fixserve.protocol.openai import parts_of, text_part
from fixserve.protocol.paths import Body, at

Message = Body
INSTRUCTIONS = ("system", "developer")
NO_IMAGE = "[An image was left out, because this model cannot see images.]"
_IMAGE_FOLLOWS = "[The image follows.]"
_IMAGE_TYPES = ("image_url", "input_image", "image")
# The kinds of parts that are text, each with the field that holds it.
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "tool_reference": "tool_name",
}
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class CallStyle:
    """The form in which a template wants tool calls and their results.

    "quoted" arguments are for a server that parses them once, before a template that wants text.
    Mistral's templates insist on `short_ids`, of nine letters or digits.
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
        """Return a tool call in this style."""
        arguments = call["function"]["arguments"]
        if self.arguments == "object" and isinstance(arguments, str):
            arguments = json.loads(arguments)
        elif self.arguments == "text":
            arguments = as_text(arguments)
        elif self.arguments == "quoted":
            arguments = json.dumps(as_text(arguments))
        call = _with_arguments(call, arguments)
        return {**call, "id": self.short_id(call.get("id"))} if self.short_ids else call

    def result(self, message: Message, name: str) -> Message:
        """Return the result of a call to the tool `name` in this style."""
        if self.short_ids:
            message = {**message, "tool_call_id": self.short_id(message.get("tool_call_id"))}
        return {"name": name, **message} if self.named_results else message


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def calls_of(message: Message) -> list[Body]:
    if message["role"] != "assistant":
        return []
    return message.get("tool_calls") or []


def arguments_in(messages: Iterable[Message]) -> list[Any]:
    """Return the arguments of each tool call in these messages, as they were given."""
    return [call["function"].get("arguments") for message in messages for call in calls_of(message)]


def _with_arguments(call: Body, arguments: object) -> Body:
    return {**call, "function": {**call["function"], "arguments": arguments}}


def is_well_formed(messages: object) -> bool:
    """Return whether a history has the shape that fitting needs. The server refuses any other."""
    return isinstance(messages, list) and all(map(_is_well_formed_message, messages))


def _is_well_formed_message(message: object) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    if not (content is None or isinstance(content, (str, list))):
        return False
    if not all(isinstance(part, dict) for part in parts_of(content)):
        return False
    calls = calls_of(message)
    if not isinstance(calls, list):
        return False
    return all(isinstance(at(call, ("function", "name")), str) for call in calls)


def is_cut(arguments: object) -> bool:
    """Return whether a call's arguments are anything but a JSON object, as when they broke off."""
    try:
        # `int` raises for NaN and Infinity, which are not JSON.
        value = json.loads(arguments, parse_constant=int) if type(arguments) is str else arguments
    except (ValueError, RecursionError):
        return True
    return not isinstance(value, dict)


def whole_arguments(arguments: object) -> Any:
    """Turn cut arguments into the text of one argument, so that the model sees what it wrote."""
    if not is_cut(arguments):
        return arguments
    return "{}" if arguments in (None, "") else as_text({"arguments": as_text(arguments)})


def with_whole_arguments(message: Message) -> Message:
    """Return the message itself if no call of it is cut, and else a repaired copy."""
    if not any(map(is_cut, arguments_in([message]))):
        return message
    calls = [
        _with_arguments(call, whole_arguments(call["function"].get("arguments")))
        for call in calls_of(message)
    ]
    return {**message, "tool_calls": calls}


def without(message: Message, *names: str) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name not in names}


def text_in(part: Body) -> str | None:
    """Return the text of a content part of any API, or None if it is not text."""
    text = part.get(_TEXT_FIELDS.get(str(part.get("type")), ""))
    return text if isinstance(text, str) else None


def with_text(part: Body, text: str) -> Body:
    """Return a part that holds text, with other text in it."""
    return {**part, _TEXT_FIELDS[part["type"]]: text}


def with_reasoning(message: Message, blank: str | None) -> Message:
    """Give an assistant's message the field of reasoning, for a template that insists on it."""
    if blank is None or message["role"] != "assistant":
        return message
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    has_reasoning = reasoning and isinstance(reasoning, str)
    return {**message, "reasoning_content": reasoning if has_reasoning else blank}


def joined(content: Any, separator: str) -> Any:
    """Join a list of parts into one string if all are text. Return any other content as it is."""
    if not isinstance(content, list):
        return content
    texts = [text_in(part) for part in content]
    if None in texts:
        return content
    return separator.join(filter(None, texts))


def with_plain_parts(message: Message) -> Message:
    """Turn the text parts of other APIs, which clients also send, into chat's `text` parts."""
    parts = parts_of(message.get("content"))
    others = [part for part in parts if part.get("type") not in ("text", "tool_reference")]
    if all(text_in(part) is None for part in others):
        return message
    return {**message, "content": [_plain_part(part) for part in parts]}


def with_references_as_text(message: Message) -> Message:
    """Turn each reference to a deferred tool into that tool's name."""
    parts = parts_of(message.get("content"))
    if all(part.get("type") != "tool_reference" for part in parts):
        return message
    return {**message, "content": joined([_plain_part(part) for part in parts], "\n")}


def _plain_part(part: Body) -> Body:
    text = text_in(part)
    return part if text is None else text_part(text)


def _is_image(part: Body) -> bool:
    return part.get("type") in _IMAGE_TYPES


def _images_in(message: Message) -> list[Body]:
    return [part for part in parts_of(message.get("content")) if _is_image(part)]


def _with_notes(message: Message, note: str) -> Message:
    """Put a note in the place of each image."""
    parts = [text_part(note) if _is_image(part) else part for part in message["content"]]
    return {**message, "content": joined(parts, "\n")}


def has_images(messages: Sequence[Message], roles: Collection[str]) -> bool:
    return any(message["role"] in roles and _images_in(message) for message in messages)


def without_images(messages: Sequence[Message], roles: Collection[str]) -> list[Message]:
    """Replace each image in the messages of these roles with a note.

    Refusing would not help, since an agent cannot take back what a tool has returned.
    """
    return [
        _with_notes(message, NO_IMAGE) if has_images([message], roles) else message
        for message in messages
    ]


def with_images_from_the_user(messages: Sequence[Message]) -> Iterator[Message]:
    """Move the images of tool results into a user's message that follows those results.

    This is for a server that looks for images only in the user's messages.
    """
    images: list[Body] = []
    for message in messages:
        if images and message["role"] != "tool":
            yield {"role": "user", "content": images}
            images = []
        if message["role"] == "tool" and _images_in(message):
            images += _images_in(message)
            message = _with_notes(message, _IMAGE_FOLLOWS)
        yield message
    if images:
        yield {"role": "user", "content": images}
