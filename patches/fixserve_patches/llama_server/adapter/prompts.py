"""The tokens of a request's prompt, from the server's own template and tokenizer."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fixserve.gateway.backend import Call, ChildClient
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.setup import setup_of

# Only the server knows what an image takes. Where this is too little, the request runs again alone.
_TOKENS_OF_A_PICTURE = 1024
_PICTURE = re.compile(rb'"type": ?"(?:image|image_url|input_image|input_audio)"')
_MOST_LETTERS_A_TOKEN = 16
_MALFORMED = (AttributeError, KeyError, TypeError, IndexError)
# A prefix's one token is thrown away, so it had better be cheap and a whole character.
ONLY_READ = {"n_predict": 0, "temperature": 0, "samplers": ["top_k"], "top_k": 1, "grammar": ""}
ONLY_READ |= {"logit_bias": [["a", 1000]], "response_fields": ["timings"]}


class Prompt(NamedTuple):
    """A prompt, which is known to begin with `tokens`. Its `size` may be an estimate."""

    tokens: list[int]
    size: int

    @property
    def exact(self) -> bool:
        return 0 < self.size == len(self.tokens)


def prompts_of(body: Mapping[str, Any]) -> int:
    prompt = body.get("prompt")
    several = isinstance(prompt, list) and not any(type(item) is int for item in prompt)
    return max(len(body["prompt"]), 1) if several else 1


def choices_of(body: Mapping[str, Any]) -> int:
    """How many slots a request takes."""
    copies = body.get("n_cmpl", body.get("n"))
    return prompts_of(body) * (max(copies, 1) if type(copies) is int else 1)


class Reader:
    """Asks the server about a prompt. With `blame`, a crash over that counts against `call`."""

    def __init__(self, link: ChildClient, call: Call, *, blame: bool = True) -> None:
        self._link = link
        self._call = call
        self._blame = blame

    async def ask(self, route: str, body: Mapping[str, Any]) -> dict[str, Any]:
        if "model" in self._call.body:  # for a server that routes between models
            body = {**body, "model": self._call.body["model"]}
        if self._blame:
            answer = await self._link.ask(self._call, route, body)
        else:
            answer = await self._link.look(route, self._call.headers, body)
        return answer if isinstance(answer, dict) else {}

    async def render(self, chat: Mapping[str, Any]) -> str | None:
        text: str | None = (await self.ask("/apply-template", chat)).get("prompt")
        return text

    async def tokenize(self, content: object, *, whole: bool, **options: bool) -> list[Any]:
        """A `whole` prompt gets the tokens that the model wants before it."""
        answer = await self.ask("/tokenize", {"content": content, "add_special": whole, **options})
        return list(answer.get("tokens", ()))

    async def source(self, body: Mapping[str, Any]) -> str | list[Any] | None:
        """The one prompt of a request, as text or as ids."""
        dialect = DIALECTS[self._call.route]
        if self._call.bulk:
            return None
        try:
            prompt = await self.render(dialect.as_chat(body)) if dialect.is_chat else body["prompt"]
        except _MALFORMED:  # the server will say how
            return None
        is_ids = isinstance(prompt, list) and any(type(item) is int for item in prompt)
        is_one = isinstance(prompt, str) or is_ids
        return prompt if is_one and self._call.route != "/infill" else None


_known: WeakKeyDictionary[Call, Prompt] = WeakKeyDictionary()


def upper_bound(call: Call) -> int:
    """No token is shorter than a byte, and a template adds at most a few paragraphs."""
    dialect = DIALECTS.get(call.route)
    return len(call.data) + (1024 if dialect and dialect.is_chat else 8)


async def prompt_of(link: ChildClient, call: Call, *, blame: bool = True) -> Prompt:
    if call not in _known:
        _known[call] = await _read(link, call, Reader(link, call, blame=blame))
    return _known[call]


async def _read(link: ChildClient, call: Call, reader: Reader) -> Prompt:
    if (source := await reader.source(call.body)) is None:
        return Prompt([], len(call.data) // (2 * prompts_of(call.body)))
    context = (await setup_of(link, call)).context
    if context and len(source) > _MOST_LETTERS_A_TOKEN * context:  # spares parsing its tokens
        return Prompt([], context)
    pictures = len(_PICTURE.findall(call.data))
    tokens = await reader.tokenize(source, whole=True)
    size = len(tokens) + pictures * _TOKENS_OF_A_PICTURE
    if route := DIALECTS[call.route].counted_at:  # to see that it was converted as the server does
        counted = (await reader.ask(route, call.body)).get("input_tokens", 0)
        if counted != len(tokens):
            return Prompt([], max(size, counted))
    if pictures and isinstance(source, str):
        before, marker, _ = source.partition((await setup_of(link, call)).media_marker)
        tokens = await reader.tokenize(before, whole=True) if marker else []
    return Prompt(tokens, size)
