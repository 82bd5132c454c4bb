"""The layer of `reply-shape`."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from fixserve import Chunk
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import mentions, off_loop
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import Body, objects_in, without
from fixserve_patches.gateway.choices import choices_wanted

_REASONING = "reasoning_content"
_NO_CALLS = re.compile(rb'"tool_calls": ?null')
_TOOLS = re.compile(rb'"tools"')


class ReplyShape(Layer):
    """Drops the whitespace around reasoning and before a call, which the template writes again.

    It also gives the reasoning as `reasoning_content`, where a server has another name for it.
    """

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.is_chat

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        may_call = "tools" in request.body or (bool(request.bulk) and mentions(request, _TOOLS))
        trimmers: dict[int, Trimmer] = defaultdict(partial(Trimmer, may_call=may_call))
        has_one_choice = choices_wanted(request.body) == 1

        def trimmed(reply: Body) -> Body:
            given = objects_in(reply.get("choices"))
            choices = [trimmers[choice.get("index", 0)].trimmed(choice) for choice in given]
            return reply if choices == given else {**reply, "choices": choices}

        async for chunk in call_next(request):
            # Most events of a plain answer are not even parsed.
            is_plain = has_one_choice and trimmers[0].passes_text and not _NO_CALLS.search(chunk)
            if chunk.status == 200 and chunk.has_data and not is_plain:
                chunk = await off_loop(chunk.is_large, chunk.edited, trimmed)
            yield chunk


@dataclass
class _Text:
    """The state of the answer or of the reasoning. Each may go on after the other, or a call."""

    has_begun: bool = False
    held_space: str = ""

    def take(self, piece: str, *, trims_start: bool, holds_end: bool) -> str:
        """Return what can be sent of the next piece."""
        if trims_start and not self.has_begun:
            piece = piece.lstrip()
        piece = self.held_space + piece
        kept = piece.rstrip() if holds_end else piece
        self.held_space = piece[len(kept) :]
        self.has_begun = self.has_begun or bool(kept)
        return kept


class Trimmer:
    """Follows one choice. It holds whitespace back until it knows what comes after that."""

    def __init__(self, *, may_call: bool) -> None:
        self._may_call = may_call
        self._answer = _Text()
        self._reasoning = _Text()
        self._has_reasoned = False
        self._has_called = False

    @property
    def passes_text(self) -> bool:
        """Return whether any more of the answer would be left as it is."""
        return self._answer.has_begun and not self._may_call

    def trimmed(self, choice: Body) -> Body:
        """Return a whole choice, or the next piece of a streamed one, without that whitespace."""
        name = "message" if "message" in choice else "delta"
        message = dict(choice.get(name) or {})
        reasoning = message.get(_REASONING) or message.get("reasoning")
        if reasoning and isinstance(reasoning, str):
            self._has_reasoned = True
            names = {_REASONING, *message.keys() & {"reasoning"}}
            text = self._reasoning.take(reasoning, trims_start=True, holds_end=True)
            message = without(message, *names) | dict.fromkeys(names if text else (), text)
        if message.get("content") and isinstance(message["content"], str):
            follows_markup = self._has_reasoned or self._has_called
            message["content"] = self._answer.take(
                message["content"], trims_start=follows_markup, holds_end=self._may_call
            )
        if message.get("tool_calls"):
            self._has_called = True
        elif "tool_calls" in message and message["tool_calls"] is None:  # which the API forbids
            del message["tool_calls"]
        if choice.get("finish_reason") and self._answer.held_space and not self._has_called:
            message["content"] = (message.get("content") or "") + self._answer.held_space
            self._answer.held_space = ""
        return choice if message == (choice.get(name) or {}) else {**choice, name: message}
