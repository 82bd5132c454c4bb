"""Finds out whether a template renders one particular history whole, as it is.

The template gets an outline of it: the same messages, with a word of its own in place of each text.
So the answer is quick for a long history, and no text can be mistaken for another.
"""

import json
import re
from typing import Any

from fixserve.protocol.paths import Body
from fixserve_patches.shared.history import content
from fixserve_patches.shared.history.content import INSTRUCTIONS, Message, calls_of
from fixserve_patches.shared.history.template import TOOL_NAME, Template, is_misread

_WORD = re.compile(r"Probe\d+Text")
# These fields decide how a template treats a message. Any other text, such as reasoning, is cut.
_KEPT_FIELDS = ("role", "name", "tool_call_id")


def renders_whole(messages: list[Message], template: Template) -> bool:
    """Return whether every text and argument would reach the prompt, and none be misread."""
    if _is_known_to_fail(messages, template):
        return False
    outline = _Outline(messages)
    prompt = template.prompt_for(outline.messages)
    if prompt is None or not outline.words <= set(_WORD.findall(prompt)):
        return False
    if '\\"Probe' in prompt:  # arguments that were quoted a second time
        return False
    plain = [_with_plain_content(message) for message in outline.messages]
    return plain == outline.messages or not is_misread(prompt, template.prompt_for(plain))


def _is_known_to_fail(messages: list[Message], template: Template) -> bool:
    """Answer from earlier findings for what agents send on every turn, which saves a rendering."""
    arguments = content.arguments_in(messages)
    if arguments and template.style.arguments != "as given":
        return True
    # No outline can stand for arguments that are missing, or are neither text nor an object.
    if not all(isinstance(each, (str, dict)) for each in arguments):
        return True
    later_roles = {message["role"] for message in messages[1:]}
    for role in later_roles.intersection(INSTRUCTIONS):
        places = [("system", role, "user"), ("user", "assistant", role, "user"), ("user", role)]
        if not any(template.takes(*place) for place in places):
            return True
    return False


def _with_plain_content(message: Message) -> Message:
    return {**message, "content": content.joined(message.get("content") or "", "\n")}


class _Outline:
    """The outline of a history. All of its `words` have to reach the prompt."""

    def __init__(self, messages: list[Message]) -> None:
        self.words: set[str] = set()
        self.messages = [self._message(message) for message in messages]

    def _message(self, given: Message) -> Message:
        message = dict(given)
        for name, value in given.items():
            if name == "content":
                message[name] = self._content(value)
            elif name == "tool_calls" and calls_of(given):
                message[name] = [self._call(call) for call in value]
            elif value and isinstance(value, str) and name not in _KEPT_FIELDS:
                message[name] = "Any."
        return message

    def _content(self, given: Any) -> Any:
        if not given:
            return given
        if isinstance(given, str):
            return self._word()
        # Fitting never touches images and sounds, and they are slow to render.
        parts = [
            content.with_text(part, self._word())
            for part in given
            if content.text_in(part) is not None
        ]
        return parts or self._word()

    def _call(self, call: Body) -> Body:
        given = call["function"].get("arguments")
        arguments: object = {"key": self._word()}
        if content.is_cut(given):
            arguments = json.dumps(arguments)[:-2]
        elif isinstance(given, str):
            arguments = json.dumps(arguments)
        return {**call, "function": {"name": TOOL_NAME, "arguments": arguments}}

    def _word(self) -> str:
        word = f"Probe{len(self.words)}Text"
        self.words.add(word)
        return word
