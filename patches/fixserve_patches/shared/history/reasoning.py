"""Brings earlier turns' reasoning from the field that a client uses to the one that is read."""

from collections.abc import Iterator
from typing import Any

from fixserve.protocol.paths import objects_in
from fixserve_patches.shared.history import content
from fixserve_patches.shared.history.content import Message, calls_of
from fixserve_patches.shared.history.template import USUAL_FIELD, ReasoningStyle, Template

_TEXT_FIELDS = (USUAL_FIELD, "reasoning", "thinking", "reasoning_text")
# LiteLLM and OpenRouter have lists of blocks.
_BLOCK_FIELDS = ("thinking_blocks", "reasoning_details")
_PART_TYPES = ("thinking", "reasoning", "reasoning_text")
_TEXT_OF_A_BLOCK = ("thinking", "text", "summary")


def with_usual_field(message: Message) -> Message:
    """Return a message with any reasoning in `reasoning_content`, which every server passes on."""
    if message["role"] != "assistant":
        return message
    parts = objects_in(message.get("content"))
    thoughts = [part for part in parts if part.get("type") in _PART_TYPES]
    reasoning = next(filter(None, _spellings(message, thoughts)), None)
    if thoughts:
        others = [part for part in parts if part.get("type") not in _PART_TYPES]
        message = {**message, "content": others or ""}
    if reasoning is None or reasoning is message.get(USUAL_FIELD):
        return message
    return {**message, USUAL_FIELD: reasoning}


def _spellings(message: Message, thoughts: list[dict[str, Any]]) -> Iterator[str]:
    yield from (message[name] for name in _TEXT_FIELDS if isinstance(message.get(name), str))
    yield from (_text_of(message.get(name)) for name in _BLOCK_FIELDS)
    yield _text_of(thoughts)


def _text_of(blocks: object) -> str:
    """Return the text of a list of blocks. In Mistral's API, a block's text is such a list too."""
    texts = []
    for block in objects_in(blocks):
        text = next((block[name] for name in _TEXT_OF_A_BLOCK if block.get(name)), "")
        texts.append(text if isinstance(text, str) else _text_of(text))
    return "".join(texts)


def for_template(messages: list[Message], template: Template) -> list[Message]:
    """Return a history with its `reasoning_content` also where the template looks for reasoning.

    If that is the same field, the result is the same list.
    """
    if not any(map(_has_reasoning, messages)):
        return messages
    style = template.reasoning_style
    if style == ReasoningStyle():
        return messages
    return [
        _in_style(message, style) if _has_reasoning(message) else message for message in messages
    ]


def text_apart_from_calls(message: Message, template: Template) -> tuple[Message, Message]:
    """Split a message in two. Its reasoning comes first, if the template prints it there."""
    text = content.without(message, "tool_calls")
    calls = {**message, "content": ""}
    if _has_reasoning(message) and template.reasoning_style.only_with_calls:
        return content.without(text, *_TEXT_FIELDS), calls
    return text, content.without(calls, *_TEXT_FIELDS)


def _has_reasoning(message: Message) -> bool:
    reasoning = message.get(USUAL_FIELD)
    return message["role"] == "assistant" and isinstance(reasoning, str) and bool(reasoning.strip())


def _in_style(message: Message, style: ReasoningStyle) -> Message:
    reasoning = message[USUAL_FIELD]
    text = content.joined(message.get("content") or "", "\n")
    if not isinstance(text, str):
        return {**message, style.field: reasoning}
    if style.tags:
        opening, closing = style.tags
        return {**message, "content": opening + reasoning + closing + text}
    if style.displaces_text and text and calls_of(message):
        return {**message, "content": "", style.field: f"{reasoning}\n\n{text}"}
    return {**message, style.field: reasoning}
