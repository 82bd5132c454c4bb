"""No request starts from a state that was computed with other LoRA adapters.

Builds up to 9222 compare a request's adapters with its slot's only if it names some, and keep no
record of them in the cache that they hold in memory beside the slots.
"""

import json
import math
from collections import deque
from collections.abc import AsyncIterator
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fixserve import Chunk, record
from fixserve.gateway.api_state import ApiChange
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve_patches.llama_server.adapter import dialects, lora, prompts, ram_cache
from fixserve_patches.llama_server.adapter.instance import Instance, chosen_instance
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack

# The smallest trained models take over 4 KiB a token, so the server has forgotten more than this.
_TOKENS_PER_MIB = 256
_FEWEST_TOKENS = 2**20
_TOKENS_WITHOUT_A_LIMIT = 2**23
# A prompt that is sent turn by turn may be stored when it is only this long.
_SHORTEST_PART = 64
# A conversation's previous turn is looked for among this many of the latest prompts.
_RECENT = 32


class _Sent(NamedTuple):
    """A prompt, with the earlier turns of its conversation. It is known to begin with `tokens`.

    `shortest` is the length of the first of those turns.
    """

    scales: lora.Scales
    tokens: bytes
    exact: bool
    shortest: int

    def shared_with(self, other: "_Sent") -> float:
        """Return the most tokens that this prompt may share with any turn of `other`."""
        shared = common_length(self.tokens, other.tokens)
        if any(shared == length(sent.tokens) and not sent.exact for sent in (self, other)):
            return math.inf
        # An earlier turn may have had another ending, where the template opens the reply.
        has_earlier_turns = other.shortest < length(other.tokens)
        return shared + NEAR if has_earlier_turns and shared + NEAR >= other.shortest else shared

    def continues(self, other: "_Sent") -> bool:
        """Return whether this prompt is a later turn of `other`, or the same again."""
        if (self.scales, self.exact) != (other.scales, other.exact):
            return False
        if self.tokens == other.tokens:
            return True
        is_longer = self.exact and length(self.tokens) > length(other.tokens)
        return is_longer and common_length(self.tokens, other.tokens) >= length(other.tokens) - NEAR


class _History:
    """The prompts that one child may still hold."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._sent: deque[_Sent] = deque()
        self._tokens = 0
        # A slot may hold a prompt for any length of time, so these are never forgotten.
        self._scales_seen: set[lora.Scales] = set()
        self.running: list[_Sent] = []
        # The last request, if nothing ran beside it. Its state is still in its slot.
        self.in_slot: _Sent | None = None

    def add(self, sent: _Sent) -> None:
        """Remember a prompt. Each conversation counts once, so a long one pushes out no other."""
        if len(self._scales_seen) < 2:
            self._scales_seen.add(sent.scales)
        recent = islice(reversed(self._sent), _RECENT)
        earlier = next(filter(sent.continues, recent), None)
        if earlier is not None:
            self._forget(earlier)
            sent = sent._replace(shortest=earlier.shortest)
        self._sent.append(sent)
        self._tokens += length(sent.tokens) + _SHORTEST_PART
        while self._tokens > self._most_tokens:
            self._forget(self._sent[0])

    def is_mixed(self, scales: lora.Scales) -> bool:
        """Return whether any request has used other scales."""
        return bool(self._scales_seen - {scales})

    def may_load_another(self, sent: _Sent, in_parts: bool) -> bool:
        """Return whether the server may start this prompt from one with other scales.

        It loads a stored prompt if it can keep a quarter of it, and its slot has less.
        """
        risks = []
        for other in self._sent:
            if other.scales == sent.scales:
                continue
            shared = sent.shared_with(other)
            stored = _SHORTEST_PART if in_parts else other.shortest
            if 4 * shared >= stored:
                risks.append(shared)
        if not risks:
            return False
        if self.running or self.in_slot is None or self.in_slot.scales != sent.scales:
            return True
        own = common_length(self.in_slot.tokens, sent.tokens)
        return own < max(risks) or 2 * own < length(sent.tokens)

    def _forget(self, sent: _Sent) -> None:
        self._sent.remove(sent)
        self._tokens -= length(sent.tokens) + _SHORTEST_PART


class AdapterCache(Layer):
    """Names each request's adapters, and turns the cache off where it holds another's prompt."""

    place = Place.ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._histories: WeakKeyDictionary[Instance, _History] = WeakKeyDictionary()

    def keeps_changes_to(self, method: str, route: str) -> bool:
        return (method, route) == ("POST", lora.ROUTE)

    async def note_change(self, change: ApiChange) -> None:
        """Note that a request which names no adapters, and still waits, gets the new scales."""
        scales = lora.scales_in(json.loads(change.data))
        if scales is None:
            return
        for history in self._histories.values():
            for sent in history.running:
                history.add(sent._replace(scales=scales))
                history.in_slot = None

    def applies_to_model(self, model: Instance) -> bool:
        return lora.has_adapters(model)

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.route in dialects.DIALECTS

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        instance = chosen_instance(request)
        cache_mib = instance.flags.number(ram_cache.FLAG, ram_cache.USUAL_MEBIBYTES)
        if instance not in self._histories:
            most_tokens = max(cache_mib * _TOKENS_PER_MIB, _FEWEST_TOKENS)
            self._histories[instance] = _History(
                _TOKENS_WITHOUT_A_LIMIT if cache_mib < 0 else most_tokens
            )
        history = self._histories[instance]
        prompt = await prompts.prompt_of(self.child, request)
        named = request.body.get("lora")
        adapters = named or await lora.listed_adapters(self.child, instance, request.headers)
        scales = lora.scales_in(adapters)
        if adapters is None or scales is None:
            async for chunk in call_next(request):  # the server will say what is wrong
                yield chunk
            return
        sent = _Sent(scales, pack(prompt.tokens), prompt.exact, len(prompt.tokens))
        fields: dict[str, Any] = {"lora": lora.as_field(adapters)}
        in_parts = instance.setup.checkpoints > 0
        if history.is_mixed(scales) and cache_mib != 0 and history.may_load_another(sent, in_parts):
            record(self.fix_id, "repaired", "read a prompt anew, as another adapter read it")
            fields["cache_prompt"] = False
        history.add(sent)
        history.in_slot = None if history.running else sent
        history.running.append(sent)
        try:
            # The adapters are named in any case, since the defaults may change while it waits.
            async for chunk in call_next(request.with_fields(**fields)):
                yield chunk
        except BaseException:
            history.in_slot = None
            raise
        finally:
            history.running.remove(sent)
