"""The tokens of a request's prompt, from the server's own template and tokenizer."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fixserve.gateway.bodies import mentions, whole_body
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.paths import Body, without
from fixserve_patches.llama_server.adapter import media
from fixserve_patches.llama_server.adapter.incremental_tokenizer import IncrementalTokenizer
from fixserve_patches.llama_server.adapter.instance import Instance, instance_of
from fixserve_patches.llama_server.adapter.reader import MALFORMED, Reader
from fixserve_patches.llama_server.adapter.setup import Setup

_MEDIUM = re.compile(rb'"(?:image(?:_url)?|input_(?:image|audio|video)|multimodal_data)"')
_MOST_LETTERS_A_TOKEN = 16
# Steps set these fields, and no prompt depends on them.
_NOT_OF_THE_PROMPT = (
    *("n_predict", "max_tokens", "max_completion_tokens", "seed", "lora", "cache_prompt"),
    *("stream", "stream_options", "stop", "chat_parser"),
)
# These fields have a prefix read. Its one token is thrown away, so that is made cheap, and a whole
# character.
ONLY_READ = {
    "n_predict": 0,
    "temperature": 0,
    "samplers": ["top_k"],
    "top_k": 1,
    "grammar": "",
    "logit_bias": [["a", 1000]],
    "response_fields": ["timings"],
}


class _Stretch(NamedTuple):
    """The text that follows a medium, from token `start` on."""

    medium: media.Medium
    start: int
    text: str


class Prompt(NamedTuple):
    """A prompt's `tokens`, or none and an estimate of its `size`. Those of media are negative."""

    tokens: list[int]
    size: int
    opening: str = ""
    stretches: Sequence[_Stretch] = ()

    @property
    def exact(self) -> bool:
        return bool(self.tokens)

    async def cut(self, reader: Reader, setup: Setup, stop: int) -> object:
        """Return its first `stop` tokens as a prompt for `/completion`, or None if it cannot."""
        if self.tokens[stop - 1] < 0:
            return None
        passed = [stretch for stretch in self.stretches if stretch.start < stop]
        if not passed:
            return self.tokens[:stop]
        last = passed[-1]
        answer = await reader.ask("/detokenize", {"tokens": self.tokens[last.start : stop]})
        text = str(answer.get("content", ""))
        if not last.text.startswith(" "):  # a tokenizer may have put a space before it
            text = text.lstrip(" ")
        if not last.text.startswith(text):
            return None
        texts = [self.opening, *(stretch.text for stretch in passed[:-1]), text]
        return media.raw_prompt(setup.media_marker.join(texts), [each.medium for each in passed])


@dataclass
class _KnownPrompt:
    """A request's `prompt`, which all its steps share as long as its `source` stays the same.

    `inferred_by` is the tokenizer that has found it from the chat's last turn.
    """

    source: tuple[Body, Sequence[bytes]] | None = None
    prompt: Prompt | None = None
    inferred_by: IncrementalTokenizer | None = None


def prompts_of(body: Body) -> int:
    """Return how many prompts a request has."""
    prompt = body.get("prompt")
    several = isinstance(prompt, list) and not any(type(item) is int for item in prompt)
    return max(len(body["prompt"]), 1) if several else 1


def choices_of(body: Body) -> int:
    """Return how many slots a request takes."""
    copies = body.get("n_cmpl", body.get("n"))
    return prompts_of(body) * (max(copies, 1) if type(copies) is int else 1)


def upper_bound(request: GatewayRequest, setup: Setup) -> int:
    """Return a number of tokens that a prompt cannot exceed, without asking the server.

    No token of a text is shorter than a byte, and a template adds at most a few paragraphs.
    """
    if has_media(request, setup):
        return sys.maxsize
    size = len(request.data) + sum(map(len, request.bulk))
    return size + (1024 if request.dialect.is_chat else 8)


def has_media(request: GatewayRequest, setup: Setup) -> bool:
    """Return whether a request may have an image, a sound or a video for the model."""
    return setup.takes_media and mentions(request, _MEDIUM)


async def prompt_of(child: ChildClient, request: GatewayRequest, *, blame: bool = True) -> Prompt:
    """Return a request's prompt. That of a very large body is not read."""
    if request.bulk:
        return Prompt([], len(request.data) // (2 * prompts_of(request.body)))
    return await whole_prompt_of(child, request, blame=blame)


async def whole_prompt_of(
    child: ChildClient, request: GatewayRequest, *, blame: bool = True
) -> Prompt:
    """Return a request's prompt, even that of a very large body. The guards cannot do without."""
    known = request.state.of_steps.get(_KnownPrompt)
    source = (without(request.body, *_NOT_OF_THE_PROMPT), request.bulk)
    if known.prompt is not None and known.source == source:
        return known.prompt
    instance = await instance_of(child, request)
    setup = instance.setup
    parsed = replace(request, body=await whole_body(request), bulk=()) if request.bulk else request
    reader = Reader(child, parsed, blame=blame)
    inferred_by = None
    if has_media(request, setup):
        prompt = await _read_with_media(parsed, setup, reader) or await _read(parsed, setup, reader)
    elif request.is_chat and not request.bulk:
        prompt, inferred_by = await _read_chat(request, instance, reader)
    else:
        prompt = await _read(parsed, setup, reader)
    if request.bulk:
        if not (prompt.exact and reader.is_reliable):
            return Prompt([], setup.context)
        prompt = Prompt(prompt.tokens, prompt.size)  # without its images
    elif not reader.is_reliable:
        return Prompt([], min(upper_bound(request, setup), setup.context))
    known.source = source
    known.prompt = prompt
    known.inferred_by = inferred_by
    return prompt


def check_count(request: GatewayRequest, size: int, cached: int) -> None:
    """Check an inferred prompt against the server's own count, and what that found cached."""
    known = request.state.of_steps.get(_KnownPrompt)
    tokenizer = known.inferred_by
    known.inferred_by = None
    source = (without(request.body, *_NOT_OF_THE_PROMPT), request.bulk)
    if tokenizer is None or known.prompt is None or known.source != source:
        return
    if size != known.prompt.size:
        tokenizer.forget(for_good=True)
    elif 2 * cached < size:
        # Its start may have changed and kept its length, as where a template writes the date.
        tokenizer.forget(for_good=False)


async def _read_chat(
    request: GatewayRequest, instance: Instance, reader: Reader
) -> tuple[Prompt, IncrementalTokenizer | None]:
    """Return a chat's prompt, and the tokenizer if that has found it from the last turn."""
    tokenizer = instance.state.get(IncrementalTokenizer)
    try:
        tokens = await tokenizer.tokens_of(request.body, reader)
    except MALFORMED:
        return await _read(request, instance.setup, reader), None
    prompt = Prompt(tokens, len(tokens)) if tokens else await _read(request, instance.setup, reader)
    tokenizer.remember(request.body, prompt.tokens)
    return prompt, tokenizer if tokens else None


async def _read(request: GatewayRequest, setup: Setup, reader: Reader) -> Prompt:
    source = await reader.source(request.body)
    if source is None:
        return Prompt([], len(request.data) // (2 * prompts_of(request.body)))
    if setup.context and len(source) > _MOST_LETTERS_A_TOKEN * setup.context:
        return Prompt([], setup.context)  # which spares parsing its tokens
    tokens = await reader.tokenize(source, whole=True)
    return Prompt(tokens, len(tokens))


async def _read_with_media(request: GatewayRequest, setup: Setup, reader: Reader) -> Prompt | None:
    """Return the prompt of a request with media, or None if it has none after all."""
    try:
        if request.is_chat:
            chat, found = media.without_media(request.body)
            text = await reader.render(chat) if found else None
        else:
            text = request.body["prompt"]["prompt_string"]
            found = media.in_raw_prompt(request.body["prompt"])
    except MALFORMED:
        return None
    if not found:
        return None
    # The server refuses such a request at once, or else nothing is known of its size.
    unknown = Prompt([], setup.context)
    texts = text.split(setup.media_marker) if isinstance(text, str) else []
    if len(texts) != len(found) + 1:
        return unknown
    tokens, *following = await reader.tokenize_between(texts)
    stretches = []
    for medium, after, its_tokens in zip(found, texts[1:], following, strict=True):
        size = await reader.size_of(medium)
        if size is None:
            return unknown
        tokens += [medium.id] * size
        stretches.append(_Stretch(medium, len(tokens), after))
        tokens += its_tokens
    return Prompt(tokens, len(tokens), texts[0], stretches)
