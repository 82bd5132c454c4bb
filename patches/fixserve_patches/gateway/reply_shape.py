"""The layer of `reply-shape`."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator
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
        trimmers: dict[int, _Trimmer] = defaultdict(partial(_Trimmer, may_call=may_call))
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


class _Trimmer:
    """Follows one choice. It holds whitespace back until it knows what comes after that."""

    def __init__(self, *, may_call: bool) -> None:
        self._may_call = may_call
        # This is the field that was written last, and whether more than whitespace was.
        self._field = ""
        self._has_begun = False
        self._follows_markup = False
        self._space = ""

    @property
    def passes_text(self) -> bool:
        """Return whether any more of the answer would be left as it is."""
        return self._field == "content" and self._has_begun and not self._may_call

    def trimmed(self, choice: Body) -> Body:
        """Return a whole choice, or the next piece of a streamed one, without that whitespace."""
        name = "message" if "message" in choice else "delta"
        message = dict(choice.get(name) or {})
        reasoning = message.get(_REASONING) or message.get("reasoning")
        if reasoning and isinstance(reasoning, str):
            names = {_REASONING, *message.keys() & {"reasoning"}}
            text = self._take(_REASONING, reasoning)
            message = without(message, *names) | dict.fromkeys(names if text else (), text)
        if message.get("content") and isinstance(message["content"], str):
            message["content"] = self._take("content", message["content"])
        if message.get("tool_calls"):
            self._turn_to("tool_calls")
        elif "tool_calls" in message and message["tool_calls"] is None:  # which the API forbids
            del message["tool_calls"]
        if choice.get("finish_reason") and self._field == "content" and self._space:
            message["content"] = (message.get("content") or "") + self._space
            self._space = ""
        return choice if message == (choice.get(name) or {}) else {**choice, name: message}

    def _turn_to(self, field: str) -> None:
        if field != self._field:
            self._follows_markup = bool(self._field) or field == _REASONING
            self._field = field
            self._has_begun = False
            self._space = ""

    def _take(self, field: str, text: str) -> str:
        self._turn_to(field)
        if self._follows_markup and not self._has_begun:
            text = text.lstrip()
        text = self._space + text
        kept = text if field == "content" and not self._may_call else text.rstrip()
        self._space = text[len(kept) :]
        self._has_begun = self._has_begun or bool(kept)
        return kept
