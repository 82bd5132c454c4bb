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
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import Instance, instance_of
from fixserve_patches.llama_server.adapter.media import Medium, without_media

MALFORMED = (AttributeError, KeyError, TypeError, IndexError)
_REMEMBERED_MEDIA = 4096
_REFUSALS = (400, 404, 500, 501)
_TOO_MANY = ("error", "n_prompt_tokens")


@dataclass
class _Sizes:
    """Of one instance. `around` counts the text of a question, by its kind and its padding."""

    can_count: bool = True
    media: OrderedDict[int, int] = field(default_factory=OrderedDict)
    around: dict[tuple[str, int], int] = field(default_factory=dict)


_sizes: WeakKeyDictionary[Instance, _Sizes] = WeakKeyDictionary()


class Reader:
    """Asks on behalf of `call`. With `blame`, a crash over a question counts against that.

    `is_reliable` turns False once a question has failed for a reason that may pass, as when a
    router's model is not loaded. What was learnt with this reader must then not be remembered.
    """

    def __init__(self, link: ChildClient, call: Call, *, blame: bool = True) -> None:
        self._link = link
        self._call = call
        self._blame = blame
        self.is_reliable = True

    async def ask(self, route: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the server's answer, or an empty one if it declines."""
        status, answer = await self._post(route, body, blame=self._blame)
        return answer if status == 200 else {}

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
            if not self.is_reliable:
                return None
            sizes.around[key] = sum(map(len, between))
        if can_count:
            status, answer = await self._post(
                "/v1/chat/completions/input_tokens", chat, blame=False
            )
            if status == 404:
                sizes.can_count = False
                return await self._measure(medium, instance, sizes)
            total = answer.get("input_tokens")
        elif sizes.around[key] >= padding:
            chat = {**chat, "max_tokens": 1, **await self._idle_slot(instance)}
            _, answer = await self._post("/v1/chat/completions", chat, blame=False)
            total = at(answer, _TOO_MANY)
        else:
            return None
        return total - sizes.around[key] if isinstance(total, int) else None

    async def _idle_slot(self, instance: Instance) -> Body:
        """A slot that is named keeps its cache."""
        if instance.setup.slots == 1:
            return {"id_slot": 0}
        slots = objects_in(await instance.look(self._link, "/slots", self._call.headers))
        return next(({"id_slot": s.get("id")} for s in slots if not s.get("is_processing")), {})

    async def _post(self, route: str, body: Body, *, blame: bool) -> tuple[int, dict[str, Any]]:
        link, call = self._link, self._call
        target = router.route_as_for(call, route)
        if blame:
            status, answer = await link.probe_for(call, target, self._named(body))
        else:
            status, answer = await link.probe(target, call.headers, self._named(body))
        if status != 200 and not await self._is_lasting(status):
            self.is_reliable = False
        return status, json_object(answer)

    async def _is_lasting(self, status: int) -> bool:
        """A router refuses with the same statuses as a model does, so the model must be there."""
        if status not in _REFUSALS:
            return False
        instance = await instance_of(self._link, self._call)
        return await instance.still_runs(self._link, self._call.headers)

    def _named(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a server that routes between models."""
        return {**body, "model": self._call.body["model"]} if "model" in self._call.body else body
