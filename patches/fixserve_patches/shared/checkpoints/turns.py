"""Finds the turn boundaries of a prompt from the model's own chat template."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from fixserve_patches.shared.checkpoints.tokens import common_length, occurrences, pack

Message = Mapping[str, Any]
# Applies the template to messages and options, generation prompt included. It may raise.
Render = Callable[..., str]
# Reads special tokens as such, and adds none.
Tokenize = Callable[[str], Sequence[int]]

_PROBE = "FIXSERVEPROBE"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}


def _say(role: str, **extra: Any) -> Message:
    return {"role": role, "content": _PROBE, **extra}


_RESULT = _say("tool", tool_call_id=_CALL["id"], name="f")
_CALLER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_TOOL_PROBE: list[Message] = [_say("user"), _CALLER, _RESULT, _RESULT]
_CHAT_PROBE = [_say("user"), _say("assistant"), _say("user")]
_PROBES = [_CHAT_PROBE, [_say("system"), _say("user")], _TOOL_PROBE]
# Marks this close together belong to one boundary.
_SAME_TURN = 5
_REMEMBERED_SYSTEM_PROMPTS = 16


class Turns:
    """Learns what a template writes after a message, by rendering a few short conversations."""

    def __init__(self, render: Render, tokenize: Tokenize) -> None:
        self._render = render
        self._tokenize = tokenize
        self._system_prompts: OrderedDict[int, bytes] = OrderedDict()
        marks: list[Sequence[int]] = []
        for glue in (text for probe in _PROBES for text in self._glue(probe) if text.strip()):
            # Its first two tokens are alike whichever role comes next. Space may join either side.
            marks += (tokenize(glue.strip())[:2], tokenize(glue)[: 2 + glue[0].isspace()])
        # A tool call ends in its arguments, so the mark there is how the result begins.
        marks += (tokenize(glue.rstrip())[-2:] for glue in self._glue(_TOOL_PROBE)[:1])
        self._marks = {pack(mark) for mark in marks if mark}

    def _glue(self, messages: list[Message]) -> list[str]:
        """What the template writes after each probe."""
        try:
            return self._render(messages).split(_PROBE)[1:]
        except Exception:
            return []

    def boundaries(self, prompt: bytes) -> list[int]:
        """The position after the token that ends each turn."""
        found = sorted({at + 1 for mark in self._marks for at in occurrences(prompt, mark)})
        return [at for before, at in pairwise([-_SAME_TURN, *found]) if at - before > _SAME_TURN]

    def system_end(
        self, prompt: bytes, messages: Sequence[Message], options: Mapping[str, Any]
    ) -> int | None:
        """Where the first user message begins, if a system prompt comes before it.

        Some templates put both in one turn. `options` are the template's, such as its tools.
        """
        system = []
        for message in messages:
            if message.get("role") not in ("system", "developer"):
                break
            system.append(message)
        if not system and not options.get("tools"):
            return None
        with suppress(Exception):
            key = hash(repr((system, options)))
            shared = self._system_prompts.pop(key, b"")
            if not (shared and prompt.startswith(shared)):  # a template may write the date
                text = self._render([*system, _say("user")], **options).partition(_PROBE)[0]
                # The last token may merge with the user's first, which differs from chat to chat.
                shared = pack(self._tokenize(text)[:-1])
            self._system_prompts[key] = shared
            if len(self._system_prompts) > _REMEMBERED_SYSTEM_PROMPTS:
                self._system_prompts.popitem(last=False)
            return common_length(prompt, shared) or None
        return None
