"""Takes a stream up again after a restart or a pause, with nothing repeated or lost.

There are two ways. A continuation sends the delivered text as part of the prompt. A replay sends
the request again with the same seed, and holds back the events that the client has. Only a
replay keeps the state of a grammar or of a seed, but rounding can make it take another turn.
"""

import json
import re
import secrets
from collections import deque

from fixserve.gateway import sse
from fixserve.gateway.delivery import Delivery, cannot_resume
from fixserve.gateway.exchange import Call, Head, InterruptedCallError, Sink
from fixserve.gateway.link import Link
from fixserve.gateway.offload import off_loop
from fixserve_patches.llama_server import usage
from fixserve_patches.llama_server.continuation import Continuation, choices_of, continuation
from fixserve_patches.llama_server.dialects import DIALECTS, Part
from fixserve_patches.llama_server.prompts import prompts_of
from fixserve_patches.llama_server.setup import setup_of

_MAX_DIVERGENCES = 3
_RANDOM_SEEDS = (None, -1, 2**32 - 1)
_IDENTITY = re.compile(rb'(?<!\\)"(?:id|item_id|call_id)":"([^"]+)"|(?<!\\)"created":([0-9]+)')
_ENDS = re.compile(
    rb'"finish_reason":"|"stop":true|"type":"(content_block_stop|message_delta|[a-z_.]+\.done)"'
)
_WHOLE_TEXT = re.compile(rb'(?<!\\)"text":"(?:[^"\\]|\\.)*"')
_KEEPALIVE_EVENTS = 64
_GOES_ON = b'data: {"choices":[{"finish_reason":null,'


def _is_plain_token(event: bytes) -> bool:
    """A quick test for most events of a chat, which need none of the closer looks."""
    return event.startswith(_GOES_ON) and b'"cache' not in event


class _DivergedError(InterruptedCallError):
    pass


class Resumption(Delivery):
    def __init__(self, link: Link, call: Call, onward: Sink) -> None:
        super().__init__(call, onward)
        self._link = link
        self._dialect = DIALECTS[call.route]
        self._seeded = self._dialect.takes_seed and call.body.get("seed") not in _RANDOM_SEEDS
        self._single = choices_of(call.body) == 1
        self._counted = False
        self._whole = b""
        self._resumed = False
        self._sent: list[bytes] = []  # parsed only if the stream breaks
        self._ending: list[bytes] = []
        self._expected: deque[bytes] = deque()
        self._aliases: dict[bytes, bytes] = {}
        self._continuing: Continuation | None = None
        self._divergences = 0

    async def first_attempt(self) -> Call:
        # Several prompts would share the seed, and equal ones would get equal replies.
        can_seed = self._dialect.takes_seed and prompts_of(self.call.body) == 1
        if self.call.body.get("stream") and can_seed and not self._seeded:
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
        parts = [self._parts(event) for event in self._sent]
        child = await self._link.keeper.ready()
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

    async def whole(self, head: Head, data: bytes) -> None:
        self._whole = data
        await super().whole(head, data)

    async def event(self, data: bytes) -> None:
        if not (self._resumed or self._ending) and _is_plain_token(data):
            self._sent.append(data)
            self.delivered += 1
            await self.onward.event(data)
        elif not sse.has_data(data) or b'"prompt_progress":' in data:
            if not (self._resumed and sse.has_data(data)):
                await self.onward.event(data)
        elif self._expected and not data.startswith(b'data: {"error"'):
            await self._hold_back(data)
        elif self._ending or (self._single and _ENDS.search(data)):
            # Sent at once or not at all, since there is no going on from half an ending.
            self._ending.append(self._as_first_attempt(data))
        else:
            self._sent.append(self._as_first_attempt(data))
            await self._send(self._sent[-1])

    async def finish(self) -> None:
        await off_loop(len(self._whole) > usage.LARGE_REPLY_BYTES, usage.count_prompt, self._whole)
        for event in self._ending:
            await self._send(event)

    async def _send(self, event: bytes) -> None:
        self._counted = self._counted or usage.count_prompt(event)
        await super().event(event)

    async def _hold_back(self, event: bytes) -> None:
        earlier = self._expected.popleft()
        if self._parts(event) != self._parts(earlier) or event[:24] != earlier[:24]:
            raise _DivergedError("the server took another turn when it started over")
        for new, old in zip(_IDENTITY.findall(event), _IDENTITY.findall(earlier), strict=False):
            self._aliases[b"".join(new)] = b"".join(old)
        if len(self._expected) % _KEEPALIVE_EVENTS == _KEEPALIVE_EVENTS - 1:
            await self.onward.event(sse.KEEPALIVE)

    def _parts(self, event: bytes) -> list[Part]:
        return list(self._dialect.parts(sse.parse(event)))

    def _as_first_attempt(self, event: bytes) -> bytes:
        if self._aliases:
            event = _IDENTITY.sub(self._first_identity, event)
        if self._continuing is None:
            return event
        if event.startswith(b"event: response.") and b".delta" not in event[:48]:
            # These repeat the text, of which this attempt may know only the end.
            said = (part for sent in self._sent for part in self._parts(sent))
            text = json.dumps("".join(part.text for part in said if part.kind == "content"))
            event = _WHOLE_TEXT.sub(lambda _: b'"text":' + text.encode(), event)
        return usage.after_continuing(
            event, self._continuing.generated, self._continuing.added_to_prompt
        )

    def _first_identity(self, found: re.Match[bytes]) -> bytes:
        value = found[1] or found[2]
        return found[0].replace(value, self._aliases.get(value, value))
