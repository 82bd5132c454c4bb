"""Has the model write the rest of a reply again, with no grammar and no parser for its calls.

With `tool_choice: "none"` the server leaves the tools in the prompt, so its cache still serves.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from fixserve.gateway.backend import Call, ChildClient, Head, Relay, Sink, whole_body
from fixserve.protocol.events import Finish, Reasoning, Text
from fixserve.protocol.paths import Body
from fixserve_patches.gateway.apis.translation import as_chat_call
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import setup_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.shared.history.content import without

_CHAT = DIALECTS["/v1/chat/completions"]
_NOT_OF_THE_SECOND = ("input", "instructions", "stream_options", "logprobs", "top_logprobs")
_COUNTS_OF_CHOICES = ("n", "n_cmpl")
# On Anthropic's route the server takes no other fields as they are.
_OF_A_MESSAGE = ("model", "stream", "temperature", "top_p", "top_k", "id_slot")


class FreeText(NamedTuple):
    text: str
    is_cut: bool


async def free_text_after(
    link: ChildClient, call: Call, reasoning: str, text: str, onward: Relay
) -> FreeText | None:
    """Return what the model writes after this start of its reply, or None if it cannot be asked.

    A replay sends the request again, and is given up as soon as the model takes another turn, as
    it soon does without a seed. A continuation then puts the start into the prompt. That comes
    second because the start may be cut into other tokens there, or lose its reasoning.
    """
    chat = await _without_a_grammar(call)
    # Under the conversation's name, this stream would take the place of the client's.
    headers = [pair for pair in call.headers if pair[0].lower() != "x-conversation-id"]

    async def ask(body: Body, expected: str = "") -> FreeText | None:
        state = replace(call.state, notes={})
        again = await as_chat_call(replace(call, errand=state, headers=headers), body)
        reply = _CollectedText(again, expected)
        with suppress(_DivergedError):
            await onward(again, reply)
        return reply.result()

    # The server repeats a client's prefill in a whole reply, and leaves it out of a stream.
    has_a_prefill = chat["messages"][-1].get("role") == "assistant"
    replay = await ask(chat if has_a_prefill else {**chat, "stream": True}, reasoning + text)
    if replay and replay.text.lstrip().startswith(text.strip()):
        rest = replay.text.lstrip().removeprefix(text.strip())
        space_sent = text[len(text.rstrip()) :]
        return FreeText(rest.removeprefix(space_sent), replay.is_cut)
    async for continued in _continuations(link, call, chat, reasoning, text):
        if found := await ask(continued):
            return found
    return None


async def _without_a_grammar(call: Call) -> Body:
    dialect, body = DIALECTS[call.route], await whole_body(call)
    if dialect.passes_on_fields:
        chat = dict(body)
    else:
        chat = {name: body[name] for name in _OF_A_MESSAGE if name in body}
        chat["stop"] = body.get("stop_sequences") or []
    chat |= dialect.as_chat(body)
    if (limit := dialect.limit(body)) is not None:
        chat["max_tokens"] = limit
    return {**without(chat, *_NOT_OF_THE_SECOND, *_COUNTS_OF_CHOICES), "tool_choice": "none"}


async def _continuations(
    link: ChildClient, call: Call, chat: Body, reasoning: str, text: str
) -> AsyncIterator[Body]:
    """Yield the requests whose prompts end with the text. Only a stream does not repeat it."""
    reader = Reader(link, call, blame=False)
    chat = {**chat, "stream": True}
    if (limit := _CHAT.limit(chat) or (await setup_of(link, call)).token_limit) is not None:
        used = len(await reader.tokenize(reasoning + text, whole=False))
        chat = dict(_CHAT.limited(chat, max(limit - used, 1)))
    # Some builds and templates take a prefill only if the model does not reason.
    variables = {**(chat.get("chat_template_kwargs") or {}), "enable_thinking": False}
    for continued in (
        _CHAT.prefilled(chat, reasoning, text),
        _CHAT.prefilled({**chat, "chat_template_kwargs": variables}, "", text),
    ):
        prompt = await reader.render(continued) if continued else None
        if continued and prompt and prompt.rstrip().endswith(text.strip()):
            yield continued


class _DivergedError(Exception):
    pass


class _CollectedText(Sink):
    """Gives up on a reply unless it starts with the `expected` reasoning and text, space aside."""

    def __init__(self, call: Call, expected: str) -> None:
        self._call = call
        self._expected = "".join(expected.split())
        self._place = 0
        self._texts: list[str] = []
        # A reply that has failed never gets a reason.
        self._reason = ""

    async def whole(self, head: Head, data: bytes) -> None:
        await self.event(data)

    async def begin(self, head: Head) -> None:
        """The client has the head of the first reply."""

    async def event(self, data: bytes) -> None:
        for event in self._call.chunk(data).content:
            if isinstance(event, (Text, Reasoning)):
                self._compare(event.text)
            if type(event) is Text:
                self._texts.append(event.text)
            elif isinstance(event, Finish):
                self._reason = event.reason or self._reason

    def _compare(self, said: str) -> None:
        letters = "".join(said.split())
        if not letters.startswith(self._expected[self._place : self._place + len(letters)]):
            raise _DivergedError
        self._place += len(letters)

    def result(self) -> FreeText | None:
        return FreeText("".join(self._texts), self._reason == "length") if self._reason else None
