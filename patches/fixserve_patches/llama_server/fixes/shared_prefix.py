"""Has llama-server read the common prefix of chats that start together once, and copy it.

The first chat's prompt is read ahead of its request, and the others wait for that. Then the disk
cache leaves a copy for each in the server's RAM cache.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from cachetools import LRUCache

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.child_process import QUESTION
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.journal.reporting import report
from fixserve.protocol.paths import at, objects_in
from fixserve_patches.llama_server.adapter import ram_cache, slot_files
from fixserve_patches.llama_server.adapter.held_state import held_state
from fixserve_patches.llama_server.adapter.instance import Instance, chosen_instance
from fixserve_patches.llama_server.adapter.parts import PartsRead
from fixserve_patches.llama_server.adapter.prompts import (
    ONLY_READ,
    choices_of,
    has_media,
    prompt_of,
)
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.setup import drafts_with_a_state
from fixserve_patches.llama_server.adapter.turns import LEAST_KEPT
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack

_WORTH_WAITING_FOR = 256
_REMEMBERED = 64
# The copied state ends so many tokens before the first prompt does.
_LEFT_UNREAD = 2
# Only its first token shows that a request has a slot, and an unstreamed reply shows nothing.
_LONGEST_HEAD_START_SECONDS = 0.5


@dataclass(eq=False)
class _Group:
    """The `prompt` that is being read, and the number of requests that wait for a copy of it."""

    prompt: bytes
    waiting: int = 0
    began: float = field(default_factory=time.monotonic)
    is_over: asyncio.Event = field(default_factory=asyncio.Event)

    def serves(self, prompt: bytes) -> bool:
        """Return whether the server would go on from a copy for this prompt."""
        least = max(_WORTH_WAITING_FOR, LEAST_KEPT * length(self.prompt))
        return common_length(self.prompt, prompt) > least

    async def wait(self) -> None:
        """Wait until the copies are made, or until it is clear that none will be."""
        self.waiting += 1
        try:
            await self.is_over.wait()
        finally:
            self.waiting -= 1


@dataclass
class _Starts:
    """Holds one model's open `groups`, and the first prompts of its `earlier` conversations.

    `openings` has a hash of the first message of each conversation that has gone on.
    """

    groups: list[_Group] = field(default_factory=list)
    earlier: deque[bytes] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    openings: LRUCache[int, None] = field(default_factory=lambda: LRUCache(_REMEMBERED))

    def has_most_of(self, prompt: bytes) -> bool:
        """Return whether the server has had half of this prompt before."""
        return any(2 * common_length(each, prompt) >= length(prompt) for each in self.earlier)

    def remove(self, group: _Group) -> None:
        """Let no more requests join a group."""
        if group in self.groups:
            self.groups.remove(group)


@dataclass
class _OfRequest:
    """Holds the `group` that waits for a request's prompt."""

    group: _Group | None = None


class Gather(Layer):
    """Lets a new chat wait for a prompt like its own, or else lets others wait for its prompt."""

    place = Place.ATTEMPT

    def applies_to_model(self, model: Instance) -> bool:
        setup = model.setup
        flags = model.flags
        # The files of numbered builds hold no checkpoints.
        files_have_checkpoints = setup.checkpoints and not is_numbered(self.backend.version)
        can_go_back = files_have_checkpoints or not setup.cannot_trim
        if flags.forbids_prompt_cache() or drafts_with_a_state(flags):
            return False
        if setup.has_adapters or not can_go_back:
            return False
        has_files = flags.value(slot_files.FLAG) is not None
        return has_files and setup.slots > 1 and ram_cache.takes_idle_slots(model)

    def applies_to(self, request: GatewayRequest) -> bool:
        body = request.body
        setup = chosen_instance(request).setup
        if not request.is_chat or request.state.number == QUESTION or request.bulk:
            return False
        if request.state.is_private or body.get("cache_prompt") is False or "id_slot" in body:
            return False
        if body.get("return_progress") or body.get("n_cache_reuse"):
            return False
        is_long = len(request.data) > _WORTH_WAITING_FOR
        return is_long and choices_of(body) == 1 and not has_media(request, setup)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        starts = chosen_instance(request).state.get(_Starts)
        group = None
        if any(
            each.get("role") == "assistant" for each in objects_in(request.body.get("messages"))
        ):
            starts.openings[_opening_of(request)] = None
        else:
            group = await self._join_or_open(request, starts)
        request.state.of_steps.get(_OfRequest).group = group
        try:
            async for chunk in call_next(request):
                yield chunk
        finally:
            if group is not None:
                starts.remove(group)
                group.is_over.set()

    async def _join_or_open(self, request: GatewayRequest, starts: _Starts) -> _Group | None:
        """Return a new group for this prompt, or None once there is nothing to wait for."""
        setup = chosen_instance(request).setup
        prompt = pack((await prompt_of(self.child, request)).tokens)
        if not _WORTH_WAITING_FOR < length(prompt) < setup.context:
            return None
        # To read a prefix of what the server holds would cut off the rest.
        is_cached = starts.has_most_of(prompt) or _opening_of(request) in starts.openings
        starts.earlier.append(prompt)
        for group in starts.groups:
            if group.serves(prompt):
                await group.wait()
                return None
        if is_cached:
            return None
        starts.groups.append(_Group(prompt))
        return starts.groups[-1]


class ReadAndCopy(Layer):
    """Has a group's prompt read, and leaves a copy for each request that has come meanwhile."""

    place = Place.SENDING

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.state.of_steps.get(_OfRequest).group is not None

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        own = request.state.of_steps.get(_OfRequest)
        group = own.group
        own.group = None
        assert group is not None
        parts = await self._read_and_copy(request, group)
        # If another chat finished in this one's slot first, the server would go on from that
        # chat's tokens, and read this one's own message again.
        head_start = min(_LONGEST_HEAD_START_SECONDS, time.monotonic() - group.began)
        chosen_instance(request).state.get(_Starts).remove(group)
        asyncio.get_running_loop().call_later(head_start, group.is_over.set)
        async for chunk in call_next(request):
            group.is_over.set()
            yield await off_loop(chunk.is_large, parts.counted_in, chunk)

    async def _read_and_copy(self, request: GatewayRequest, group: _Group) -> PartsRead:
        instance = chosen_instance(request)
        setup = instance.setup
        state = held_state(request)
        parts = PartsRead()
        if state.restored or state.leave_copies is None:
            return parts
        reader = Reader(self.child, request)
        tokens = (await prompt_of(self.child, request)).tokens
        copied = tokens[:-_LEFT_UNREAD]

        async def read(prefix: list[int]) -> None:
            report(prompt=len(tokens), has_begun=len(instance.process.working_on) < setup.slots)
            parts.add(await reader.ask("/completion", {"prompt": prefix, **ONLY_READ}), request)

        # Whole micro-batches are the very passes of the bare server. With checkpoints, the prompt
        # has just been read in parts.
        whole_batches = (len(copied) - 1) // setup.micro_batch * setup.micro_batch
        if whole_batches and not setup.cannot_trim:
            await read(tokens[:whole_batches])
        if not self._copies_for(group, instance):
            return parts
        await read(copied[:-1])
        seconds = time.monotonic() - group.began
        wanted = self._copies_for(group, instance)
        if wanted and (made := await state.leave_copies(copied, wanted, seconds)):
            record(self.fix_id, "repaired", f"read a prefix once for {1 + made} requests")
        return parts

    def _copies_for(self, group: _Group, instance: Instance) -> int:
        """Return how many of the waiting requests can have a copy and a slot for it."""
        tokens = length(group.prompt)
        setup = instance.setup
        copies = min(group.waiting, setup.slots - 1, setup.pool // tokens - 1)
        version = self.backend.version
        while copies > 0 and not ram_cache.has_room_to_spare(instance, version, tokens, copies):
            copies -= 1
        return max(copies, 0)


def _opening_of(request: GatewayRequest) -> int:
    return hash(repr(at(request.body, ("messages", 0))))
