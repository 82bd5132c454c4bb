"""Has a template write sample replies, and cuts out what the model itself would have written."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import takewhile

from fixserve.protocol.openai import tool_call
from fixserve.protocol.paths import Body
from fixserve_patches.shared.history.content import with_reasoning
from fixserve_patches.shared.history.template import TOOLS, Template
from fixserve_patches.shared.tool_calls.cursor import ParsedCall
from fixserve_patches.shared.tool_calls.forms import TAG, pieces

ANSWER = "ProbeAnswer"
THOUGHT = "ProbeThought"
_QUESTION = "ProbeQuestion"
_NEXT_QUESTION = "ProbeNext"
_LAST_MARK = re.compile(rf"(?:{TAG.pattern}|[^\s<>]*>*)\Z")


def shared_start(first: str, second: str) -> str:
    """Return the common prefix of two texts, in whole tags and words."""
    return "".join(_shared(pieces(first), pieces(second)))


def shared_end(first: str, second: str) -> str:
    """Return the common suffix of two texts, in whole tags and words."""
    backwards = _shared(pieces(first)[::-1], pieces(second)[::-1])
    return "".join(reversed(backwards))


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [piece for piece, _ in pairs]


def last_mark_of(text: str) -> str:
    """Return the tag that a text ends with, or else all that follows its last tag or space."""
    found = _LAST_MARK.search(text)
    return found[0] if found else ""


class Samples:
    """The texts that a template writes after a question. Each is empty if it refuses."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._texts: dict[str, str] = {}

    def _once(self, name: str, write: Callable[[], str]) -> str:
        """Return a text that is written only the first time.

        `cached_property` would hold one lock for all instances before Python 3.12. A thread that
        renders through the gateway's event loop would then block that loop, and wait for ever.
        """
        if name not in self._texts:
            self._texts[name] = write()
        return self._texts[name]

    @property
    def whole_prompt(self) -> str:
        """All of a prompt with tools, which may describe how to call them."""
        return self._once("prompt", lambda: self._template.render([_user(_QUESTION)], TOOLS) or "")

    @property
    def prompt(self) -> str:
        """The end of the prompt that the model goes on from."""
        return self.whole_prompt.rpartition(_QUESTION)[2]

    @property
    def answer(self) -> str:
        """An answer, up to the user's next words."""
        return self._once("answer", lambda: self._before_a_question({"content": ANSWER}))

    @property
    def answer_with_thought(self) -> str:
        """An answer with reasoning. It is the last turn, since earlier ones lose theirs."""
        field = self._template.reasoning_style.field
        reply = {"role": "assistant", "content": ANSWER, field: THOUGHT}
        return self._once("thought", lambda: self._text_of([reply]))

    def turn_with(self, calls: Sequence[ParsedCall], text: str = "") -> str:
        """Return a turn with these calls, up to the user's next words."""
        style = self._template.style
        styled = [
            style.call(tool_call(call.id, call.name, json.dumps(call.arguments))) for call in calls
        ]
        return self._before_a_question({"content": text, "tool_calls": styled})

    def written(self, calls: Sequence[ParsedCall]) -> str:
        """Return how the template writes these calls, without what surrounds any other reply."""
        calling = self.turn_with(calls)
        before, _, after = self.answer.partition(ANSWER)
        shared = shared_start(calling, before)
        text = calling.removeprefix(shared)
        if text.startswith(calls[0].name):  # the name stands where an answer has another word
            text = last_mark_of(shared) + text
        # A template may take a call only as the last turn.
        at_the_end = self._text_of([{"role": "assistant", "content": ANSWER}]).partition(ANSWER)[2]
        return text.removesuffix(
            max(shared_end(text, after), shared_end(text, at_the_end), key=len)
        )

    def _before_a_question(self, fields: Body) -> str:
        reply = {"role": "assistant", **fields}
        text = self._text_of([reply, _user(_NEXT_QUESTION)]) or self._text_of([reply])
        return text.partition(_NEXT_QUESTION)[0]

    def _text_of(self, later: list[Body]) -> str:
        blank = self._template.blank_reasoning
        messages = [with_reasoning(message, blank) for message in (_user(_QUESTION), *later)]
        return (self._template.render(messages, TOOLS) or "").partition(_QUESTION)[2]


def _user(text: str) -> Body:
    return {"role": "user", "content": text}
