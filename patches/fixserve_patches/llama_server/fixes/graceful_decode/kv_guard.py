"""Requests that each fit the context all complete, however many arrive together."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import cast

from fixserve import Chunk, record, refusal
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import AttemptInterruptedError, CallNext, StoppableReader
from fixserve.protocol.events import Finish
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import Instance, chosen_instance
from fixserve_patches.llama_server.adapter.prompts import choices_of, upper_bound, whole_prompt_of
from fixserve_patches.llama_server.adapter.setup import Setup
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.llama_server.fixes.graceful_decode.kv_admission import KvAdmission
from fixserve_patches.llama_server.fixes.graceful_decode.kv_pool import SHORT_REPLY, Claim

_OVERFLOW = "Context size has been exceeded"
# These routes put a prompt into the KV cache too, but the gateway does not read theirs.
_OTHER_ROUTES = ("embedding", "rerank", "audio")
_OWN_CHAT_ROUTES = ("/messages", "/responses")


@dataclass
class _EarlierAttempts:
    """Remembers that a request must run `alone`, or needs `floor` tokens."""

    alone: bool = False
    floor: int = 0


class DraftRoom(Layer):
    """Ends a reply the draft's length before the end of the context."""

    place = Place.ATTEMPT

    def applies_to_model(self, model: Instance) -> bool:
        if cast(LlamaServer, self.backend).draft_flags:  # the server cuts those drafts to fit
            return False
        return bool(model.setup.draft and model.setup.context and not model.setup.shifts_context)

    def applies_to(self, request: GatewayRequest) -> bool:
        if request.route not in DIALECTS:
            return False
        setup = chosen_instance(request).setup
        return upper_bound(request, setup) + _limit(request, setup) + setup.draft >= setup.context

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        setup = chosen_instance(request).setup
        prompt = await whole_prompt_of(self.child, request)
        room = setup.context - prompt.size - setup.draft - 1
        if prompt.exact and _limit(request, setup) > room:
            if room < 1:
                message = (
                    f"The prompt has {prompt.size} tokens and the draft needs {setup.draft} more, "
                    f"but the context holds {setup.context}. Shorten the prompt, or raise "
                    "--ctx-size."
                )
                param = "messages" if request.is_chat else "prompt"
                raise refusal(self.fix_id, param, message, code="context_length_exceeded")
            request = request.with_body(request.dialect.limited(request.body, room))
        async for chunk in call_next(request):
            yield chunk


class KvGuard(Layer):
    """Runs a request only while the KV cache that all slots share has room for it."""

    place = Place.ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._by_model: dict[str | None, KvAdmission] = {}

    def applies_to_model(self, model: Instance) -> bool:
        return bool(model.setup.pool)

    def applies_to(self, request: GatewayRequest) -> bool:
        route = request.route
        if route in DIALECTS:
            return True
        uses_the_cache = route.endswith(_OWN_CHAT_ROUTES) or any(n in route for n in _OTHER_ROUTES)
        return uses_the_cache and not self._admission_for(request).is_empty

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        setup = chosen_instance(request).setup
        earlier = request.state.of_steps.get(_EarlierAttempts)
        admission = self._admission_for(request)
        claim = self._claim(request, setup, earlier)
        async with admission.admitted(request, claim, setup) as entry:
            if claim.cut_at is not None:
                request = request.with_body(request.dialect.limited(request.body, claim.cut_at))
            async with call_next(request) as reply:
                entry.reader = StoppableReader(reply)
                async for chunk in entry.reader:
                    if chunk.head is not None or chunk.error:
                        await self._check(chunk, claim, earlier)
                    yield chunk
                    if chunk.head is None:
                        admission.note_token(claim)
            if entry.reader.is_stopped:
                earlier.floor = admission.floor_after_a_pause(claim)
                record(self.fix_id, "retried", "paused a stream until the KV cache has room")
                raise AttemptInterruptedError("it was paused for lack of KV cache")

    def _admission_for(self, request: GatewayRequest) -> KvAdmission:
        name = chosen_instance(request).name
        if name not in self._by_model:
            self._by_model[name] = KvAdmission(self.child)
        return self._by_model[name]

    def _claim(self, request: GatewayRequest, setup: Setup, earlier: _EarlierAttempts) -> Claim:
        limit = _limit(request, setup)
        is_short = limit <= SHORT_REPLY and limit < setup.context
        # With a draft, an overflow aborts the server. Without, it costs a second attempt.
        hopeful = not setup.draft
        # Closing its connection does not stop a stream that outlives its client, and a stream on
        # another route cannot be resumed.
        can_pause = request.route in DIALECTS and not self.backend.outlives_client(request)
        # With response_fields, a reply may not show that a cap has cut it.
        can_be_held_in = can_pause if request.streams else "response_fields" not in request.body
        return Claim(
            request.state.number,
            min(upper_bound(request, setup), setup.context),
            limit,
            request.streams,
            draft=setup.draft,
            slots=min(choices_of(request.body), setup.slots),
            whole=is_short or not (hopeful or can_be_held_in),
            can_pause=can_pause,
            hopeful=hopeful,
            alone=earlier.alone,
            floor=earlier.floor,
        )

    async def _check(self, chunk: Chunk, claim: Claim, earlier: _EarlierAttempts) -> None:
        """Interrupt an attempt that the KV cache has failed, or that has outgrown its share."""
        if chunk.error and chunk.error.message.startswith(_OVERFLOW) and not claim.alone:
            earlier.alone = True
            record(self.fix_id, "retried", "a request alone, after the KV cache overflowed")
            raise AttemptInterruptedError("the KV cache overflowed")
        cap = claim.cut_at
        # A reply that was cut in a tool call may come as an error.
        if (
            cap
            and chunk.is_whole
            and (chunk.status == 500 or await _has_reached(cap, claim, chunk))
        ):
            earlier.floor = 4 * cap
            record(self.fix_id, "retried", f"a reply outgrew its share of {cap} tokens")
            raise AttemptInterruptedError("the KV cache was too full")


async def _has_reached(cap: int, claim: Claim, whole: Chunk) -> bool:
    if claim.slots > 1:  # the counts are of one choice only
        events = await off_loop(whole.is_large, lambda: whole.content)
        return any(isinstance(event, Finish) and event.reason == "length" for event in events)
    usage = await off_loop(whole.is_large, lambda: whole.usage)
    return usage is not None and (usage.generated or 0) >= cap


def _limit(request: GatewayRequest, setup: Setup) -> int:
    """Return the most tokens that a request can generate."""
    if request.route not in DIALECTS:
        return 0
    limits = (request.limit, setup.token_limit, setup.context)
    return next(limit for limit in limits if limit is not None)
