"""Takes a stream up again after a restart or a pause, with nothing repeated or lost.

There are two ways. A continuation sends the delivered text as part of the prompt. A replay sends
the request again with the same seed, and holds back the events that the client has. Only a
replay keeps the state of a grammar or of a seed, but rounding can make it take another turn.
"""

import secrets
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from fixserve import Chunk
from fixserve.gateway.backend import Call, ChildClient, InterruptedCallError, Sink
from fixserve.gateway.retrying_response import RetryingResponse, cannot_resume
from fixserve.protocol import sse
from fixserve.protocol.events import Finish, Text
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.continuation import Continuation, continuation
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import setup_of
from fixserve_patches.llama_server.adapter.prompts import choices_of, prompts_of

_MAX_DIVERGENCES = 3
_RANDOM_SEEDS = (None, -1, 2**32 - 1)
_IDENTITY = ("id", "item_id", "call_id", "created")
# An `id` in these is a token's.
_OF_TOKENS = ("logprobs", "completion_probabilities")
_KEEPALIVE_EVENTS = 64
# How most events of a chat begin. They need none of the closer looks, and so are never parsed.
_PLAIN_TOKEN = b'data: {"choices":[{"finish_reason":null,'


class _DivergedError(InterruptedCallError):
    pass


class Resumption(RetryingResponse):
    """A reply whose stream goes on in a later attempt."""

    def __init__(self, link: ChildClient, call: Call, onward: Sink) -> None:
        super().__init__(call, onward)
        self._link = link
        self._dialect = DIALECTS[call.route]
        self._seeded = self._dialect.passes_on_fields and call.body.get("seed") not in _RANDOM_SEEDS
        self._single = choices_of(call.body) == 1
        self._resumed = False
        self._sent: list[Chunk] = []
        self._ending: list[Chunk] = []
        self._expected: deque[Chunk] = deque()
        self._aliases: dict[object, object] = {}
        self._continuing: Continuation | None = None
        self._divergences = 0

    async def first_attempt(self) -> Call:
        # Several prompts would share the seed, and equal ones would get equal replies.
        can_seed = self._dialect.passes_on_fields and prompts_of(self.call.body) == 1
        if self.call.request.streams and can_seed and not self._seeded:
            if (await setup_of(self._link, self.call)).random_seed:
                self.call = self.call.with_field("seed", secrets.randbits(31))
            else:
                self._seeded = True
        return self.call

    async def next_attempt(self, why: InterruptedCallError) -> Call:
        diverged = isinstance(why, _DivergedError)
        self._divergences += diverged
        if self._divergences > _MAX_DIVERGENCES:
            raise cannot_resume(why)
        parts = [chunk.content for chunk in self._sent]
        child = await self._link.supervisor.ready()
        found = await continuation(self._link, self.call, [p for some in parts for p in some])
        if child.ended.done():
            return await self.next_attempt(InterruptedCallError(why))
        # A replay comes first where only it can give the reply that there would have been.
        greedy = self.call.body.get("temperature") == 0 or self.call.body.get("top_k") == 1
        faithful = found is not None and (found.same_tokens if greedy else not self._seeded)
        failed_last = diverged and self._continuing is not None
        self._continuing = found if (faithful or self._divergences) and not failed_last else None
        opening = next((index for index, some in enumerate(parts) if some), 0)
        self._expected = deque(self._sent[:opening] if self._continuing else self._sent)
        self._ending, self._aliases, self._resumed = [], {}, bool(self._sent)
        return self._continuing.call if self._continuing else self.call

    async def event(self, data: bytes) -> None:
        chunk = self.call.chunk(data)
        if not (self._resumed or self._ending) and chunk.startswith(_PLAIN_TOKEN):
            self._sent.append(chunk)
            await super().event(chunk)
        elif not sse.has_data(chunk) or "prompt_progress" in chunk.json:
            if not (self._resumed and sse.has_data(chunk)):
                await self.onward.event(chunk)
        elif self._expected and not chunk.error:
            await self._hold_back(chunk)
        elif self._ending or (self._single and Finish in map(type, chunk.content)):
            # Sent at once or not at all, since there is no going on from half an ending.
            self._ending.append(self._as_first_attempt(chunk))
        else:
            self._sent.append(self._as_first_attempt(chunk))
            await super().event(self._sent[-1])

    async def finish(self) -> None:
        for chunk in self._ending:
            await super().event(chunk)

    async def _hold_back(self, chunk: Chunk) -> None:
        earlier = self._expected.popleft()
        if chunk.content != earlier.content or chunk.json.get("type") != earlier.json.get("type"):
            raise _DivergedError("the server took another turn when it started over")
        self._aliases.update(zip(_ids_in(chunk.json), _ids_in(earlier.json), strict=False))
        if len(self._expected) % _KEEPALIVE_EVENTS == _KEEPALIVE_EVENTS - 1:
            await self.onward.event(sse.KEEPALIVE)

    def _as_first_attempt(self, chunk: Chunk) -> Chunk:
        if self._aliases:
            chunk = chunk.edited(_replacing(_IDENTITY, lambda id_: self._aliases.get(id_, id_)))
        if (continuing := self._continuing) is None:
            return chunk
        if (kind := str(chunk.json.get("type"))).startswith("response.") and ".delta" not in kind:
            # These repeat the text, of which this attempt may know only the end.
            said = (part for sent in self._sent for part in sent.content)
            text = "".join(part.text for part in said if isinstance(part, Text))
            chunk = chunk.edited(_replacing(("text",), lambda _: text))
        if (usage := chunk.usage) is None:
            return chunk
        # What was generated before was sent as more of the prompt.
        added = continuing.added_to_prompt
        too_many = max((usage.cached or 0) - (usage.prompt - added), 0) if usage.prompt else 0
        changes = (-added, -too_many, continuing.generated)
        return chunk.edited(lambda reply: self._dialect.shifted(reply, *changes))


def _ids_in(node: object) -> Iterator[object]:
    if isinstance(node, list):
        for item in node:
            yield from _ids_in(item)
    elif isinstance(node, dict):
        yield from (node[name] for name in _IDENTITY if isinstance(node.get(name), (str, int)))
        yield from _ids_in([value for name, value in node.items() if name not in _OF_TOKENS])


def _replacing(names: tuple[str, ...], new: Callable[[object], object]) -> Callable[[Body], Body]:
    """An edit of the plain values under these names, at any depth."""

    def edit(node: Any, name: str = "") -> Any:
        if name in _OF_TOKENS:
            return node
        if isinstance(node, dict):
            return {key: edit(value, key) for key, value in node.items()}
        if isinstance(node, list):
            return [*map(edit, node)]
        return new(node) if name in names else node

    return edit
