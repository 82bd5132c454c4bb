"""Asks the server about a prompt: its text, its tokens, and the sizes of its media."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from fixserve.gateway.backend import Call, ChildClient
from fixserve.protocol.openai import text_part
from fixserve.protocol.paths import Body, at, objects_in
from fixserve.protocol.sse import json_object
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import Instance, instance_of
from fixserve_patches.llama_server.adapter.media import Medium, without_media

MALFORMED = (AttributeError, KeyError, TypeError, IndexError)
_REMEMBERED_MEDIA = 4096
_TOO_MANY = ("error", "n_prompt_tokens")


@dataclass
class _Sizes:
    """Of one instance. `around` counts the text of a question, by its kind and its padding."""

    can_count: bool = True
    media: OrderedDict[int, int] = field(default_factory=OrderedDict)
    around: dict[tuple[str, int], int] = field(default_factory=dict)


_sizes: WeakKeyDictionary[Instance, _Sizes] = WeakKeyDictionary()


class Reader:
    """With `blame`, a crash over a question counts against `call`."""

    def __init__(self, link: ChildClient, call: Call, *, blame: bool = True) -> None:
        self._link = link
        self._call = call
        self._blame = blame

    async def ask(self, route: str, body: Mapping[str, Any]) -> dict[str, Any]:
        if self._blame:
            answer = await self._link.ask(self._call, route, self._named(body))
        else:
            answer = await self._link.look(route, self._call.headers, self._named(body))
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
        except MALFORMED:  # the server will say how
            return None
        is_ids = isinstance(prompt, list) and any(type(item) is int for item in prompt)
        is_one = isinstance(prompt, str) or is_ids
        return prompt if is_one and self._call.route != "/infill" else None

    async def tokenize_between(self, texts: list[str]) -> list[list[int]]:
        """The texts between the media of a prompt, each alone, as the server reads them."""
        return [await self.tokenize(text, whole=not index) for index, text in enumerate(texts)]

    async def size_of(self, medium: Medium) -> int | None:
        """With the tokens that the server puts around it. The model does not run for this."""
        instance = await instance_of(self._link, self._call)
        sizes = _sizes.setdefault(instance, _Sizes())
        if medium.id not in sizes.media:
            if not (size := await self._measure(medium, instance, sizes)):
                return None
            sizes.media[medium.id] = size
            if len(sizes.media) > _REMEMBERED_MEDIA:
                sizes.media.popitem(last=False)
        return sizes.media[medium.id]

    async def _measure(self, medium: Medium, instance: Instance, sizes: _Sizes) -> int | None:
        """A build that cannot count is asked a question that is too long, and says by how much."""
        can_count = sizes.can_count  # another request may find out meanwhile
        padding = 1 if can_count else instance.setup.context
        parts = [medium.part, text_part(" a" * padding)]
        chat: Body = {"messages": [{"role": "user", "content": parts}]}
        if (key := (medium.part["type"], padding)) not in sizes.around:
            if (text := await self.render(without_media(chat)[0])) is None:
                return None
            between = await self.tokenize_between(text.split(instance.setup.media_marker))
            sizes.around[key] = sum(map(len, between))
        if can_count:
            status, answer = await self._probe("/v1/chat/completions/input_tokens", chat)
            if status == 404:
                sizes.can_count = False
                return await self._measure(medium, instance, sizes)
            total = answer.get("input_tokens")
        elif sizes.around[key] >= padding:
            chat = {**chat, "max_tokens": 1, **await self._idle_slot(instance)}
            total = at((await self._probe("/v1/chat/completions", chat))[1], _TOO_MANY)
        else:
            return None
        return total - sizes.around[key] if isinstance(total, int) else None

    async def _idle_slot(self, instance: Instance) -> Body:
        """A slot that is named keeps its cache."""
        if instance.setup.slots == 1:
            return {"id_slot": 0}
        slots = objects_in(await instance.look(self._link, "/slots", self._call.headers))
        return next(({"id_slot": s.get("id")} for s in slots if not s.get("is_processing")), {})

    async def _probe(self, route: str, body: Body) -> tuple[int, Body]:
        status, answer = await self._link.probe(route, self._call.headers, self._named(body))
        return status, json_object(answer)

    def _named(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a server that routes between models."""
        return {**body, "model": self._call.body["model"]} if "model" in self._call.body else body
