"""Has the model write the rest of a reply again, with no grammar and no parser for its calls.

With `tool_choice: "none"` the server leaves the tools in the prompt, so its cache still serves.
"""

from collections.abc import AsyncIterator
from typing import NamedTuple

from fixserve.gateway.bodies import whole_body, with_whole_body
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext, Reply
from fixserve.protocol.events import Finish, Reasoning, Text
from fixserve.protocol.openai import prefill_of, prefilled
from fixserve.protocol.paths import Body, without
from fixserve_patches.llama_server.adapter.dialects import CHAT
from fixserve_patches.llama_server.adapter.instance import another_in_this_attempt, chosen_instance
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.streams import without_conversation

_NOT_OF_THE_SECOND = ("stream_options", "logprobs", "top_logprobs", "n", "n_cmpl")


class FreeText(NamedTuple):
    """Holds what the model has written. If that `is_cut`, a limit has ended it."""

    text: str
    is_cut: bool


async def free_text_after(
    child: ChildClient, request: GatewayRequest, reasoning: str, text: str, call_next: CallNext
) -> FreeText | None:
    """Return what the model writes after this start of its reply, or None if it cannot be asked.

    A replay sends the request again, and is given up as soon as the model takes another turn, as
    it soon does without a seed. A continuation then puts the start into the prompt. That comes
    second because the start may be cut into other tokens there, or lose its reasoning.
    """
    chat = {**without(await whole_body(request), *_NOT_OF_THE_SECOND), "tool_choice": "none"}

    async def ask(body: Body, expected: str = "") -> FreeText | None:
        another = without_conversation(another_in_this_attempt(request))
        again = await with_whole_body(another, body)
        async with call_next(again) as reply:
            return await _text_of(reply, expected)

    # The server repeats a client's prefill in a whole reply, and leaves it out of a stream.
    has_a_prefill = prefill_of(chat) is not None
    replay = await ask(chat if has_a_prefill else {**chat, "stream": True}, reasoning + text)
    if replay and replay.text.lstrip().startswith(text.strip()):
        rest = replay.text.lstrip().removeprefix(text.strip())
        space_sent = text[len(text.rstrip()) :]
        return FreeText(rest.removeprefix(space_sent), replay.is_cut)
    async for continued in _continuations(child, request, chat, reasoning, text):
        if found := await ask(continued):
            return found
    return None


async def _continuations(
    child: ChildClient, request: GatewayRequest, chat: Body, reasoning: str, text: str
) -> AsyncIterator[Body]:
    """Yield the requests whose prompts end with the text. Only a stream does not repeat it."""
    reader = Reader(child, request, blame=False)
    chat = {**chat, "stream": True}
    limit = CHAT.limit(chat) or chosen_instance(request).setup.token_limit
    if limit is not None:
        used = len(await reader.tokenize(reasoning + text, whole=False))
        chat = CHAT.limited(chat, max(limit - used, 1))
    # Some builds and templates take a prefill only if the model does not reason.
    variables = {**(chat.get("chat_template_kwargs") or {}), "enable_thinking": False}
    for continued in (
        prefilled(chat, reasoning, text),
        prefilled({**chat, "chat_template_kwargs": variables}, "", text),
    ):
        prompt = await reader.render(continued)
        if prompt and prompt.rstrip().endswith(text.strip()):
            yield continued


async def _text_of(reply: Reply, expected: str) -> FreeText | None:
    """Return a reply's text, or None if it fails or does not start as `expected`, space aside."""
    expected = "".join(expected.split())
    place = 0
    texts = []
    reason = ""
    async for chunk in reply:
        for event in chunk.content:
            if isinstance(event, (Text, Reasoning)):
                letters = "".join(event.text.split())
                if not letters.startswith(expected[place : place + len(letters)]):
                    return None
                place += len(letters)
            if isinstance(event, Text):
                texts.append(event.text)
            elif isinstance(event, Finish):
                reason = event.reason or reason
    return FreeText("".join(texts), reason == "length") if reason else None
