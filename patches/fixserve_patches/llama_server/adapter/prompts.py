"""The tokens of a request's prompt, from the server's own template and tokenizer."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fixserve import attached
from fixserve.gateway.backend import Call, ChildClient
from fixserve.gateway.bodies import mentions, whole_body
from fixserve_patches.llama_server.adapter import media
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.incremental_tokenizer import IncrementalTokenizer
from fixserve_patches.llama_server.adapter.instance import Instance, instance_of, setup_of
from fixserve_patches.llama_server.adapter.reader import MALFORMED, Reader
from fixserve_patches.llama_server.adapter.setup import Setup

_MEDIUM = re.compile(rb'"(?:image(?:_url)?|input_(?:image|audio|video)|multimodal_data)"')
_MOST_LETTERS_A_TOKEN = 16
_INFERRED = "inferred prompt"
# A prefix's one token is thrown away, so it had better be cheap and a whole character.
ONLY_READ = {"n_predict": 0, "temperature": 0, "samplers": ["top_k"], "top_k": 1, "grammar": ""}
ONLY_READ |= {"logit_bias": [["a", 1000]], "response_fields": ["timings"]}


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
        """Its first `stop` tokens as a prompt for `/completion`. None where it cannot be cut."""
        if self.tokens[stop - 1] < 0:
            return None
        if not (passed := [stretch for stretch in self.stretches if stretch.start < stop]):
            return self.tokens[:stop]
        last = passed[-1]
        answer = await reader.ask("/detokenize", {"tokens": self.tokens[last.start : stop]})
        text = str(answer.get("content", ""))
        # A tokenizer may have put a space before it.
        if not last.text.startswith(text := text if last.text[:1] == " " else text.lstrip(" ")):
            return None
        texts = [self.opening, *(stretch.text for stretch in passed[:-1]), text]
        return media.raw_prompt(setup.media_marker.join(texts), [each.medium for each in passed])


def prompts_of(body: Mapping[str, Any]) -> int:
    prompt = body.get("prompt")
    several = isinstance(prompt, list) and not any(type(item) is int for item in prompt)
    return max(len(body["prompt"]), 1) if several else 1


def choices_of(body: Mapping[str, Any]) -> int:
    """How many slots a request takes."""
    copies = body.get("n_cmpl", body.get("n"))
    return prompts_of(body) * (max(copies, 1) if type(copies) is int else 1)


_known: WeakKeyDictionary[Call, Prompt] = WeakKeyDictionary()
_known_of_large: WeakKeyDictionary[Call, Prompt] = WeakKeyDictionary()


def upper_bound(call: Call, setup: Setup) -> int:
    """No token of a text is shorter than a byte, and a template adds at most a few paragraphs."""
    if has_media(call, setup):
        return sys.maxsize
    dialect = DIALECTS.get(call.route)
    size = sum(map(len, (call.data, *call.bulk)))
    return size + (1024 if dialect and dialect.is_chat else 8)


def has_media(call: Call, setup: Setup) -> bool:
    return setup.takes_media and mentions(call, _MEDIUM)


async def prompt_of(link: ChildClient, call: Call, *, blame: bool = True) -> Prompt:
    """Returns a request's prompt. That of a very large body is not read."""
    if call in _known:
        return _known[call]
    setup = await setup_of(link, call)
    reader = Reader(link, call, blame=blame)
    if has_media(call, setup) and not call.bulk:
        prompt = await _read_with_media(call, setup, reader)
    else:
        prompt = await _read_a_sequel(call, await instance_of(link, call), reader)
    prompt = prompt or await _read(call, setup, reader)
    if not reader.is_reliable:
        return Prompt([], min(upper_bound(call, setup), setup.context))
    _known[call] = prompt
    return prompt


async def whole_prompt_of(link: ChildClient, call: Call, *, blame: bool = True) -> Prompt:
    """As `prompt_of`, but it parses a very large body too. The guards cannot do without."""
    if not call.bulk:
        return await prompt_of(link, call, blame=blame)
    if call in _known_of_large:
        return _known_of_large[call]
    setup = await setup_of(link, call)
    parsed = replace(call, body=await whole_body(call), bulk=())
    reader = Reader(link, parsed, blame=blame)
    prompt = await _read_with_media(parsed, setup, reader) if has_media(call, setup) else None
    prompt = prompt or await _read(parsed, setup, reader)
    if not (prompt.exact and reader.is_reliable):
        return Prompt([], setup.context)
    _known_of_large[call] = Prompt(prompt.tokens, prompt.size)  # without its images
    return _known_of_large[call]


def check_count(call: Call, counts: tuple[int, int] | None) -> None:
    """By the server's reply, these are the size of its prompt and the part that was cached."""
    tokenizer, size = call.state.notes.pop(_INFERRED, (None, 0))
    if tokenizer and counts and (counts[0] != size or 2 * counts[1] < size):
        # Its start may have changed and kept its length, as where a template writes the date.
        tokenizer.forget(for_good=counts[0] != size)


async def _read_a_sequel(call: Call, instance: Instance, reader: Reader) -> Prompt | None:
    if call.bulk or not (dialect := DIALECTS[call.route]).is_chat:
        return None
    tokenizer = attached(instance, f"sequels of {call.route}", IncrementalTokenizer)
    try:
        tokens = await tokenizer.tokens_of(chat := dialect.as_chat(call.body), reader)
    except MALFORMED:
        return None
    if tokens:
        call.state.notes[_INFERRED] = tokenizer, len(tokens)
    prompt = Prompt(tokens, len(tokens)) if tokens else await _read(call, instance.setup, reader)
    tokenizer.remember(chat, prompt.tokens)
    return prompt


async def _read(call: Call, setup: Setup, reader: Reader) -> Prompt:
    if (source := await reader.source(call.body)) is None:
        return Prompt([], len(call.data) // (2 * prompts_of(call.body)))
    if setup.context and len(source) > _MOST_LETTERS_A_TOKEN * setup.context:
        return Prompt([], setup.context)  # which spares parsing its tokens
    tokens = await reader.tokenize(source, whole=True)
    if (counted := await _counted(call, reader)) not in (None, len(tokens)):
        return Prompt([], max(len(tokens), counted or 0))
    return Prompt(tokens, len(tokens))


async def _counted(call: Call, reader: Reader) -> int | None:
    """To see that another API's request was converted as the server does."""
    route = DIALECTS[call.route].counted_at
    return int((await reader.ask(route, call.body)).get("input_tokens", 0)) if route else None


async def _read_with_media(call: Call, setup: Setup, reader: Reader) -> Prompt | None:
    """None if it has none after all."""
    try:
        if (dialect := DIALECTS[call.route]).is_chat:
            chat, found = media.without_media(dialect.as_chat(call.body))
            text = await reader.render(chat) if found else None
        else:
            prompt = call.body["prompt"]
            text, found = prompt["prompt_string"], media.in_raw_prompt(prompt)
    except MALFORMED:
        return None
    if not found:
        return None
    # The server refuses such a request at once, or else nothing is known of its size.
    unknown = Prompt([], setup.context)
    if not isinstance(text, str) or len(texts := text.split(setup.media_marker)) != len(found) + 1:
        return unknown
    (tokens, *following), stretches = await reader.tokenize_between(texts), []
    for medium, after, its_tokens in zip(found, texts[1:], following, strict=True):
        if (size := await reader.size_of(medium)) is None:
            return unknown
        tokens += [medium.id] * size
        stretches.append(_Stretch(medium, len(tokens), after))
        tokens += its_tokens
    counted = await _counted(call, reader)
    # Earlier builds count the marks of the media as text.
    if counted not in (None, len(tokens)) and counted != len(
        await reader.tokenize(text, whole=True)
    ):
        return Prompt([], max(len(tokens), counted or 0))
    return Prompt(tokens, len(tokens), texts[0], stretches)
