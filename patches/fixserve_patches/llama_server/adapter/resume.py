"""Takes a stream up again after a restart or a pause, with nothing repeated or lost.

There are two ways. A continuation sends the delivered text as part of the prompt. A replay sends
the request again with the same seed, and holds back the events that the client has. Only a
replay keeps the state of a grammar or of a seed, but rounding can make it take another turn.
"""

import secrets
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fixserve import Chunk
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.retrying import RetryPlan, cannot_resume
from fixserve.gateway.steps import AttemptInterruptedError, Reply
from fixserve.protocol import sse
from fixserve.protocol.collecting import events_in
from fixserve.protocol.events import Finish
from fixserve_patches.llama_server.adapter.continuation import Continuation, continuation
from fixserve_patches.llama_server.adapter.dialects import is_progress
from fixserve_patches.llama_server.adapter.instance import chosen_instance
from fixserve_patches.llama_server.adapter.prompts import choices_of, prompts_of

_MAX_DIVERGENCES = 3
_RANDOM_SEEDS = (None, -1, 2**32 - 1)
_IDENTITY = ("id", "created")
# An `id` in these is a token's.
_OF_TOKENS = ("logprobs", "completion_probabilities")
_KEEPALIVE_EVENTS = 64
# Most events of a chat begin like this. They need none of the closer looks, and are never parsed.
_PLAIN_TOKEN = b'data: {"choices":[{"finish_reason":null,'


class Resumption(RetryPlan):
    """Goes on with a stream in a later attempt."""

    def __init__(self, child: ChildClient, request: GatewayRequest) -> None:
        super().__init__(request)
        self._child = child
        self._is_seeded = request.body.get("seed") not in _RANDOM_SEEDS
        self._has_one_choice = choices_of(request.body) == 1
        self._sent: list[Chunk] = []
        self._divergences = 0
        # The rest is about the present attempt.
        self._is_resumed = False
        self._has_diverged = False
        self._expected: deque[Chunk] = deque()
        self._first_ids: dict[object, object] = {}
        self._continuation: Continuation | None = None

    async def first_attempt(self) -> GatewayRequest:
        # Several prompts would share the seed, and equal ones would get equal replies.
        if not self._is_seeded and prompts_of(self.request.body) == 1:
            if chosen_instance(self.request).setup.random_seed:
                self.request = self.request.with_fields(seed=secrets.randbits(31))
            else:
                self._is_seeded = True
        return self.request

    async def next_attempt(self, why: AttemptInterruptedError) -> GatewayRequest:
        if self._divergences > _MAX_DIVERGENCES:
            raise cannot_resume(why)
        has_continuation_diverged = self._has_diverged and self._continuation is not None
        found = await self._possible_continuation()
        is_wanted = found is not None and (self._divergences > 0 or self._is_faithful(found))
        self._continuation = found if is_wanted and not has_continuation_diverged else None
        self._is_resumed = bool(self._sent)
        self._has_diverged = False
        self._first_ids = {}
        if self._continuation is None:
            self._expected = deque(self._sent)
            return self.request
        # A continuation repeats only the events that open a stream.
        opening = next(index for index, chunk in enumerate(self._sent) if chunk.content)
        self._expected = deque(self._sent[:opening])
        return self._continuation.request

    async def new_chunks(self, reply: Reply) -> AsyncIterator[Chunk]:
        state = self.request.state
        # It is sent at once or not at all, since there is no going on from half an ending.
        ending: list[Chunk] = []
        async for chunk in reply:
            if is_progress(chunk) and chunk.head is None and "prompt_progress" in chunk.json:
                if not self._is_resumed:
                    yield chunk
            elif chunk.startswith(_PLAIN_TOKEN) and not (self._is_resumed or ending):
                self._sent.append(chunk)
                state.delivered += 1
                yield chunk
            elif chunk.head or not sse.has_data(chunk):
                yield chunk
            elif self._expected and not chunk.error:
                self._compare_with_sent(chunk)
                if len(self._expected) % _KEEPALIVE_EVENTS == _KEEPALIVE_EVENTS - 1:
                    yield self.request.chunk(sse.KEEPALIVE)
            elif ending or (self._has_one_choice and Finish in map(type, chunk.content)):
                ending.append(self._as_first_attempt(chunk))
            else:
                self._sent.append(self._as_first_attempt(chunk))
                state.delivered += 1
                yield self._sent[-1]
        for chunk in ending:
            state.delivered += 1
            yield chunk

    async def _possible_continuation(self) -> Continuation | None:
        """Return the continuation, as a server that has stayed up for the questions sees it."""
        while True:
            process = await self._child.supervisor.ready()
            found = await continuation(self._child, self.request, events_in(self._sent))
            if not process.ended.done():
                return found

    def _is_faithful(self, found: Continuation) -> bool:
        """Return False if only a replay can give the reply that there would have been."""
        body = self.request.body
        is_greedy = body.get("temperature") == 0 or body.get("top_k") == 1
        return found.same_tokens if is_greedy else not self._is_seeded

    def _compare_with_sent(self, chunk: Chunk) -> None:
        earlier = self._expected.popleft()
        if chunk.content != earlier.content:
            self._has_diverged = True
            self._divergences += 1
            raise AttemptInterruptedError("the server took another turn when it started over")
        self._first_ids.update(zip(_ids_in(chunk.json), _ids_in(earlier.json), strict=False))

    def _as_first_attempt(self, chunk: Chunk) -> Chunk:
        """Return a chunk with the ids and the counts that the first attempt would have given it."""
        if self._first_ids:
            chunk = chunk.edited(self._with_first_ids)
        if self._continuation is None:
            return chunk
        usage = chunk.usage
        if usage is None:
            return chunk
        # What was generated before was sent as more of the prompt.
        added = self._continuation.added_to_prompt
        generated = self._continuation.generated
        too_many = max((usage.cached or 0) - (usage.prompt - added), 0) if usage.prompt else 0
        return chunk.edited(
            lambda reply: chunk.dialect.shifted(reply, -added, -too_many, generated)
        )

    def _with_first_ids(self, node: Any, name: str = "") -> Any:
        if name in _OF_TOKENS:
            return node
        if isinstance(node, dict):
            return {key: self._with_first_ids(value, key) for key, value in node.items()}
        if isinstance(node, list):
            return [self._with_first_ids(item) for item in node]
        return self._first_ids.get(node, node) if name in _IDENTITY else node


def _ids_in(node: object) -> Iterator[object]:
    if isinstance(node, list):
        for item in node:
            yield from _ids_in(item)
    elif isinstance(node, dict):
        yield from (node[name] for name in _IDENTITY if isinstance(node.get(name), (str, int)))
        yield from _ids_in([value for name, value in node.items() if name not in _OF_TOKENS])
