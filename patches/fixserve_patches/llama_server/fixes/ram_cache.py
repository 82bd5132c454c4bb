"""Has llama-server look into its RAM cache when a request goes back to an earlier conversation.

The server does not look there if a slot is somewhat like the prompt, as a sub-agent's is. And where
it does look, the idle slots may leave no room in the pool for what it finds. Any new request moves
those slots into the RAM cache first, so the gateway sends one of a single token.

The server never loads a long conversation just for its system prompt, as is needed after a
compaction. So that gets an entry of its own, when the conversation is about to leave its slot.
"""

from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.child_process import QUESTION
from fixserve.gateway.request import GatewayRequest, RequestState
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import at
from fixserve_patches.llama_server.adapter import ram_cache, router
from fixserve_patches.llama_server.adapter.chat_turns import ChatTurns
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.held_state import held_state
from fixserve_patches.llama_server.adapter.instance import Instance, chosen_instance
from fixserve_patches.llama_server.adapter.prompts import has_media, prompt_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.slot_files import Slots
from fixserve_patches.llama_server.adapter.turns import LEAST_KEPT, is_next_turn
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack, unpack

_REMEMBERED = 4
# That is two million tokens or so, which is more than a RAM cache holds.
_REMEMBERED_BYTES = 8 * 2**20
# Fewer tokens are read again about as quickly as a slot is copied.
_WORTH_LOADING = 256


@dataclass
class _Conversation:
    """A conversation's latest `request` of `size` bytes, and its `tokens` once they were needed."""

    request: GatewayRequest
    size: int
    tokens: bytes | None = None
    has_system_entry: bool = False


@dataclass
class _Recent:
    """The conversations of one run of a model, with the latest last.

    The one `in_a_slot` has had a reply, and no other request has come since.
    """

    conversations: deque[_Conversation] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    in_a_slot: _Conversation | None = None
    turns: ChatTurns = field(default_factory=ChatTurns)


class RamCache(Layer):
    """Empties the idle slots before a request whose prefix is in the RAM cache, and in no slot."""

    place = Place.ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._running = 0

    def applies_to_model(self, model: Instance) -> bool:
        return ram_cache.takes_idle_slots(model) and not model.setup.has_adapters

    def applies_to(self, request: GatewayRequest) -> bool:
        is_a_read_ahead = request.state.number == QUESTION
        return request.route in DIALECTS and not is_a_read_ahead

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        instance = chosen_instance(request)
        recent = instance.state.get(_Recent)
        in_a_slot = recent.in_a_slot
        recent.in_a_slot = None
        own = None
        self._running += 1
        try:
            if request.is_chat and not (request.bulk or has_media(request, instance.setup)):
                own = await self._note(request, in_a_slot)
            async for chunk in call_next(request):
                if self._running == 1 and chunk.status == 200 and chunk.has_data:
                    recent.in_a_slot = own
                yield chunk
        finally:
            self._running -= 1

    async def _note(
        self, request: GatewayRequest, in_a_slot: _Conversation | None
    ) -> _Conversation:
        """Prepare the RAM cache for a request, and return its conversation."""
        recent = chosen_instance(request).state.get(_Recent).conversations
        earlier = list(recent)
        last_turn = next(
            (one for one in reversed(earlier) if is_next_turn(one.request.body, request)), None
        )
        # It is kept for a while, so it must not hold all that the steps have noted of it.
        state = RequestState(QUESTION, dialect_of=request.state.dialect_of)
        own = _Conversation(
            router.without_loading(replace(request, state=state)), len(request.data)
        )
        if last_turn is not None:
            recent.remove(last_turn)
            own.has_system_entry = last_turn.has_system_entry
        recent.append(own)
        while len(recent) > 1 and sum(one.size for one in recent) > _REMEMBERED_BYTES:
            recent.popleft()
        if not self._may_free_slots(request):
            return own
        if in_a_slot and last_turn is None and _opens_otherwise(in_a_slot.request, request):
            await self._keep_system_prompt(request, in_a_slot)
        if len(earlier) > 1 and last_turn is not earlier[-1]:
            await self._free_slots_if_that_helps(request, earlier)
        return own

    async def _keep_system_prompt(self, request: GatewayRequest, leaving: _Conversation) -> None:
        """Cut a slot back to its system prompt. The server first saves the whole conversation."""
        instance = chosen_instance(request)
        may_sleep = instance.flags.number("--sleep-idle-seconds", -1) >= 0
        if leaving.has_system_entry or instance.setup.cannot_trim or may_sleep:
            return
        tokens = await self._tokens_of(leaving)
        if not ram_cache.has_room_to_spare(instance, self.backend.version, length(tokens)):
            return
        reader = Reader(self.child, leaving.request, blame=False)
        _, end = await instance.state.get(_Recent).turns.find(leaving.request, tokens, reader)
        if not (end and _WORTH_LOADING <= end < LEAST_KEPT * length(tokens)):
            return
        *system, following = unpack(tokens)[: end + 1]
        # The server keeps no entry that is a mere prefix of another.
        other = next((token for token in system if token != following), following)
        await Slots(self.child, instance, request.headers).read([*system, other], cached=True)
        leaving.has_system_entry = True
        record(self.fix_id, "repaired", "gave a system prompt an entry in the RAM cache")

    def _may_free_slots(self, request: GatewayRequest) -> bool:
        body = request.body
        is_settled = "id_slot" in body or body.get("cache_prompt") is False
        is_short = len(request.data) < 4 * _WORTH_LOADING
        return self._running == 1 and not (is_settled or is_short or held_state(request).restored)

    async def _free_slots_if_that_helps(
        self, request: GatewayRequest, earlier: list[_Conversation]
    ) -> None:
        tokens = (await prompt_of(self.child, request)).tokens
        prompt = pack(tokens)
        *in_the_cache, in_a_slot = [await self._tokens_of(one) for one in earlier]
        least = common_length(in_a_slot, prompt) + _WORTH_LOADING
        if any(
            common_length(entry, prompt) >= max(least, LEAST_KEPT * length(entry))
            for entry in in_the_cache
        ):
            slots = Slots(self.child, chosen_instance(request), request.headers)
            await slots.read(tokens[-1:], cached=False)
            record(self.fix_id, "repaired", "had the server look into its RAM cache")

    async def _tokens_of(self, conversation: _Conversation) -> bytes:
        if conversation.tokens is None:
            prompt = await prompt_of(self.child, conversation.request, blame=False)
            conversation.tokens = pack(prompt.tokens)
        return conversation.tokens


def _opens_otherwise(earlier: GatewayRequest, request: GatewayRequest) -> bool:
    """Return whether a chat begins with another message than an earlier one does."""
    first = ("messages", 0)
    return bool(at(earlier.body, first) != at(request.body, first))
