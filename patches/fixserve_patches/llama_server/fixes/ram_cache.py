"""Has llama-server look into its RAM cache when a request goes back to an earlier conversation.

The server does not look there if a slot is somewhat like the prompt, as a sub-agent's is. And where
it does look, the idle slots may leave no room in the pool for what it finds. Any new request moves
those slots into the RAM cache first, so the gateway sends one of a single token.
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
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.held_state import held_state
from fixserve_patches.llama_server.adapter.instance import Instance, chosen_instance
from fixserve_patches.llama_server.adapter.prompts import has_media, prompt_of
from fixserve_patches.llama_server.adapter.slot_files import Slots
from fixserve_patches.llama_server.adapter.turns import LEAST_KEPT, is_next_turn
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack

_REMEMBERED = 4
# Fewer tokens are read again about as quickly as a slot is copied.
_WORTH_LOADING = 256


@dataclass
class _Conversation:
    """A conversation's latest `request`, and its `tokens` once they were needed."""

    request: GatewayRequest
    tokens: bytes | None = None


@dataclass
class _Recent:
    """The conversations of one run of a model, with the latest last."""

    conversations: deque[_Conversation] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))


class RamCache(Layer):
    """Empties the idle slots before a request whose prefix is in the RAM cache, and in no slot."""

    place = Place.ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._running = 0

    def applies_to_model(self, model: Instance) -> bool:
        flags = model.flags
        setup = model.setup
        keeps_idle_slots = flags.switch(
            "--cache-idle-slots CACHE_IDLE_SLOTS", "--no-cache-idle-slots"
        )
        empties_slots = setup.slots == 1 or (bool(setup.pool) and keeps_idle_slots is not False)
        has_one = flags.number("-cram --cache-ram CACHE_RAM", -1) != 0
        return has_one and empties_slots and not setup.has_adapters

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.is_chat and not request.bulk

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        self._running += 1
        try:
            if not has_media(request, chosen_instance(request).setup):
                await self._note(request)
            async for chunk in call_next(request):
                yield chunk
        finally:
            self._running -= 1

    async def _note(self, request: GatewayRequest) -> None:
        recent = chosen_instance(request).state.get(_Recent).conversations
        earlier = list(recent)
        own = next(
            (one for one in reversed(earlier) if is_next_turn(one.request.body, request)), None
        )
        if own is not None:
            recent.remove(own)
        # It is kept for a while, so it must not hold all that the steps have noted of it.
        state = RequestState(QUESTION, dialect_of=request.state.dialect_of)
        recent.append(_Conversation(router.without_loading(replace(request, state=state))))
        if len(earlier) > 1 and own is not earlier[-1] and self._may_free_slots(request):
            await self._free_slots_if_that_helps(request, earlier)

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
