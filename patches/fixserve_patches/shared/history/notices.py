"""Joins what an agent says inside a task to the tool's result that it follows.

A user's turn would end the task for templates such as Qwen's. They then drop the reasoning of all
its turns, so the model forgets it and the server reads the task again.
"""

import re
from collections.abc import Callable

from fixserve.protocol.openai import parts_of, text_part
from fixserve_patches.shared.history.content import INSTRUCTIONS, Message, joined

# Claude Code and opencode use the first two, and Codex the last.
_OPENING = re.compile(r"\s*<(system-reminder|task-notification|subagent_notification)>")
_BETWEEN = "\n\n"


def text_of(message: Message) -> str:
    """Return a message's content if it is all text, and otherwise an empty string."""
    content = joined(message.get("content"), "\n")
    return content if isinstance(content, str) else ""


def is_a_notice(message: Message) -> bool:
    """Return whether a message has an agent's notices, and not a word of the user's own."""
    text = text_of(message).rstrip()
    place = 0
    while opening := _OPENING.match(text, place):
        closing = f"</{opening[1]}>"
        end = text.find(closing, opening.end())
        if end < 0:
            return False
        place = end + len(closing)
    return 0 < place == len(text)


def joined_to_results(messages: list[Message], belongs: Callable[[Message], bool]) -> list[Message]:
    """Return a history in which each user's message that `belongs` ends the result before it."""
    history: list[Message] = []
    last_result: int | None = None
    for message in messages:
        role = message["role"]
        if role == "user" and last_result is not None and belongs(message):
            history[last_result] = with_more_text(history[last_result], text_of(message))
            continue
        if role == "tool":
            last_result = len(history)
        elif role not in INSTRUCTIONS:
            last_result = None
        history.append(message)
    return history


def with_more_text(message: Message, text: str) -> Message:
    """Return a message that ends with a further paragraph."""
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [*parts_of(content), text_part(_BETWEEN + text)]}
    return {**message, "content": f"{content}{_BETWEEN}{text}" if content else text}
