"""Finds the turn boundaries of a prompt from the model's own chat template."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any

from fixserve_patches.shared.checkpoints.tokens import common_length, occurrences, pack

Message = Mapping[str, Any]
# This applies the template to messages and options, generation prompt included. It may raise.
Render = Callable[..., str]
# This reads special tokens as such, and adds none.
Tokenize = Callable[[str], Sequence[int]]

_PROBE = "FIXSERVEPROBE"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}


def _probe_message(role: str, **extra: Any) -> Message:
    return {"role": role, "content": _PROBE, **extra}


_TOOL_RESULT = _probe_message("tool", tool_call_id=_CALL["id"], name="f")
_CALLING_MESSAGE = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_TOOL_PROBE: list[Message] = [_probe_message("user"), _CALLING_MESSAGE, _TOOL_RESULT, _TOOL_RESULT]
_CHAT_PROBE = [_probe_message("user"), _probe_message("assistant"), _probe_message("user")]
_PROBES = [_CHAT_PROBE, [_probe_message("system"), _probe_message("user")], _TOOL_PROBE]
# Marks this close together belong to one boundary.
_SAME_TURN = 5
_REMEMBERED_SYSTEM_PROMPTS = 16


class Turns:
    """Learns what a template writes after a message, by rendering a few short conversations."""

    def __init__(self, render: Render, tokenize: Tokenize) -> None:
        self._render = render
        self._tokenize = tokenize
        # The tokens before the first user message, by a hash of what has rendered them.
        self._system_prompts: OrderedDict[int, bytes] = OrderedDict()
        self._marks = {pack(mark) for mark in self._find_marks() if mark}

    def boundaries(self, prompt: bytes) -> list[int]:
        """Return the position after the token that ends each turn."""
        found = sorted({at + 1 for mark in self._marks for at in occurrences(prompt, mark)})
        return [at for before, at in pairwise([-_SAME_TURN, *found]) if at - before > _SAME_TURN]

    def system_end(
        self, prompt: bytes, messages: Sequence[Message], options: Mapping[str, Any]
    ) -> int | None:
        """Return where the first user message begins, if a system prompt comes before it.

        Some templates put both in one turn. `options` are the template's, such as its tools.
        """
        system = list(takewhile(_is_instruction, messages))
        if not system and not options.get("tools"):
            return None
        try:
            return common_length(prompt, self._system_tokens(prompt, system, options)) or None
        except Exception:
            return None

    def _system_tokens(
        self, prompt: bytes, system: list[Message], options: Mapping[str, Any]
    ) -> bytes:
        """Return the tokens that the template writes before the first user message."""
        key = hash(repr((system, options)))
        tokens = self._system_prompts.pop(key, b"")
        if not (tokens and prompt.startswith(tokens)):  # a template may write the date
            rendered = self._render([*system, _probe_message("user")], **options)
            text = rendered.partition(_PROBE)[0]
            # The last token may merge with the user's first, which differs from chat to chat.
            tokens = pack(self._tokenize(text)[:-1])
        self._system_prompts[key] = tokens
        if len(self._system_prompts) > _REMEMBERED_SYSTEM_PROMPTS:
            self._system_prompts.popitem(last=False)
        return tokens

    def _find_marks(self) -> Iterator[Sequence[int]]:
        """Yield the short runs of tokens with which the template ends a turn."""
        for probe in _PROBES:
            for text in self._texts_after_messages(probe):
                if not text.strip():
                    continue
                # The first two tokens are alike whichever role comes next. Space before them may
                # join the message, or be a token of its own.
                yield self._tokenize(text.strip())[:2]
                count = 3 if text[0].isspace() else 2
                yield self._tokenize(text)[:count]
        # A tool call ends in its arguments, so the mark there is how the result begins.
        if texts := self._texts_after_messages(_TOOL_PROBE):
            yield self._tokenize(texts[0].rstrip())[-2:]

    def _texts_after_messages(self, messages: list[Message]) -> list[str]:
        """Return what the template writes after each probe, or nothing if it refuses the chat."""
        try:
            return self._render(messages).split(_PROBE)[1:]
        except Exception:
            return []


def _is_instruction(message: Message) -> bool:
    return message.get("role") in ("system", "developer")
