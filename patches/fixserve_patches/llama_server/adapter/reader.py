"""Asks the server about a prompt: its text, its tokens, and the sizes of its media."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.openai import text_part
from fixserve.protocol.paths import Body, at, objects_in
from fixserve.protocol.sse import json_object
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.dialects import COUNT_ROUTE, RENDER_ROUTE
from fixserve_patches.llama_server.adapter.instance import Instance, instance_of
from fixserve_patches.llama_server.adapter.media import Medium, without_media

MALFORMED = (AttributeError, KeyError, TypeError, IndexError)
_REMEMBERED_MEDIA = 4096
_NOTICING_SECONDS = 2.0
_POLL_SECONDS = 0.02
_REFUSALS = (400, 404, 500, 501)
_TOO_MANY = ("error", "n_prompt_tokens")


@dataclass
class _Sizes:
    """The sizes of one model's media. `around` counts a question's text, by kind and padding."""

    can_count: bool = True
    media: LRUCache[int, int] = field(default_factory=lambda: LRUCache(_REMEMBERED_MEDIA))
    around: dict[tuple[str, int], int] = field(default_factory=dict)


class Reader:
    """Asks on behalf of `request`. With `blame`, a crash over a question counts against that.

    `is_reliable` turns False once a question has failed for a reason that may pass, as when a
    router's model is not loaded. What was learnt with this reader must then not be remembered.
    """

    def __init__(self, child: ChildClient, request: GatewayRequest, *, blame: bool = True) -> None:
        self._child = child
        self._request = request
        self._blame = blame
        self.is_reliable = True

    async def ask(self, route: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """Return the server's answer, or an empty one if it declines."""
        status, answer = await self._post(route, body, blame=self._blame)
        return answer if status == 200 else {}

    async def render(self, chat: Mapping[str, Any]) -> str | None:
        """Return the prompt that the template makes of a chat, or None if it refuses."""
        text: str | None = (await self.ask(RENDER_ROUTE, chat)).get("prompt")
        return text

    async def tokenize(self, content: object, *, whole: bool, **options: bool) -> list[Any]:
        """Return tokens. A `whole` prompt gets those that the model wants before it."""
        answer = await self.ask("/tokenize", {"content": content, "add_special": whole, **options})
        return list(answer.get("tokens", ()))

    async def source(self, body: Mapping[str, Any]) -> str | list[Any] | None:
        """Return the one prompt of a request, as text or as ids."""
        if self._request.bulk:
            return None
        prompt = await self.render(body) if self._request.is_chat else body.get("prompt")
        is_ids = isinstance(prompt, list) and any(type(item) is int for item in prompt)
        is_one = isinstance(prompt, str) or is_ids
        return prompt if is_one and self._request.route != "/infill" else None

    async def tokenize_between(self, texts: list[str]) -> list[list[int]]:
        """Tokenize the texts between the media of a prompt, each alone, as the server does."""
        return [await self.tokenize(text, whole=not index) for index, text in enumerate(texts)]

    async def wait_for_the_slot(self) -> None:
        """Wait until the server has noticed that a reply was closed, which takes it a token or two.

        A request that went on from that reply would get another slot meanwhile, and start anew.
        """
        instance = await instance_of(self._child, self._request)
        deadline = time.monotonic() + _NOTICING_SECONDS
        while instance.setup.slots > 1 and time.monotonic() < deadline:
            slots = objects_in(await instance.look(self._child, "/slots", self._request.headers))
            busy = sum(bool(slot.get("is_processing")) for slot in slots)
            if slots and busy <= len(instance.process.working_on):
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def size_of(self, medium: Medium) -> int | None:
        """Return a medium's tokens with those around it. The model does not run for this."""
        instance = await instance_of(self._child, self._request)
        sizes = instance.state.get(_Sizes)
        if medium.id not in sizes.media:
            size = await self._measure(medium, instance, sizes)
            if not size:
                return None
            sizes.media[medium.id] = size
        return sizes.media[medium.id]

    async def _measure(self, medium: Medium, instance: Instance, sizes: _Sizes) -> int | None:
        """Ask for a count. A build that has none gets too long a chat, and says by how much."""
        can_count = sizes.can_count  # another request may find out meanwhile
        padding = 1 if can_count else instance.setup.context
        parts = [medium.part, text_part(" a" * padding)]
        chat: Body = {"messages": [{"role": "user", "content": parts}]}
        key = (medium.part["type"], padding)
        if key not in sizes.around:
            light_chat, _ = without_media(chat)
            text = await self.render(light_chat)
            if text is None:
                return None
            between = await self.tokenize_between(text.split(instance.setup.media_marker))
            if not self.is_reliable:
                return None
            sizes.around[key] = sum(map(len, between))
        if can_count:
            status, answer = await self._post(COUNT_ROUTE, chat, blame=False)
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
        """Return the field that names an idle slot, since a slot that is named keeps its cache."""
        if instance.setup.slots == 1:
            return {"id_slot": 0}
        slots = objects_in(await instance.look(self._child, "/slots", self._request.headers))
        idle = [slot for slot in slots if not slot.get("is_processing")]
        return {"id_slot": idle[0].get("id")} if idle else {}

    async def _post(self, route: str, body: Body, *, blame: bool) -> tuple[int, dict[str, Any]]:
        child = self._child
        request = self._request
        target = router.route_as_for(request, route)
        if blame:
            status, answer = await child.probe_for(request, target, self._named(body))
        else:
            status, answer = await child.probe(target, request.headers, self._named(body))
        if status != 200 and not await self._is_lasting(status):
            self.is_reliable = False
        return status, json_object(answer)

    async def _is_lasting(self, status: int) -> bool:
        """Return whether a refusal is the model's own. A router gives the same statuses."""
        if status not in _REFUSALS:
            return False
        instance = await instance_of(self._child, self._request)
        return await instance.still_runs(self._child, self._request.headers)

    def _named(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a question with the request's model, for a server that routes between them."""
        if "model" not in self._request.body:
            return body
        return {**body, "model": self._request.body["model"]}
