"""No request starts from a state that was computed with other LoRA adapters.

Builds up to 9222 compare a request's adapters with its slot's only if it names some, and keep no
record of them in the cache that they hold in memory beside the slots.
"""

from collections import deque
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fixserve import record
from fixserve.gateway.backend import Call, ChildClient, Layer, Relay, Sink
from fixserve_patches.features.checkpoints.tokens import common_length, length, pack
from fixserve_patches.llama_server.adapter import dialects, prompts
from fixserve_patches.llama_server.adapter.instance import Instance, instance_of
from fixserve_patches.llama_server.adapter.reader import Reader

# The scale of each adapter that is on, by its id.
Scales = frozenset[tuple[int, float]]

_REMEMBERED_TOKENS = 2**23
# A prompt that is sent turn by turn may be stored when it is only this long.
_SHORTEST_PART = 64


class _Sent(NamedTuple):
    """`tokens` are those that the prompt is known to begin with."""

    scales: Scales
    tokens: bytes
    exact: bool

    def shared_with(self, other: "_Sent") -> float:
        shared = common_length(self.tokens, other.tokens)
        may_go_on = any(shared == length(sent.tokens) and not sent.exact for sent in (self, other))
        return float("inf") if may_go_on else shared


class _History:
    """The prompts that one child may still hold."""

    def __init__(self) -> None:
        self._sent: deque[_Sent] = deque()
        self._tokens = 0
        self.running = 0
        # The last request, if nothing ran beside it. Its state is still in its slot.
        self.in_slot: _Sent | None = None

    def add(self, sent: _Sent) -> None:
        self._sent.append(sent)
        self._tokens += length(sent.tokens) + _SHORTEST_PART
        while self._tokens > _REMEMBERED_TOKENS:
            self._tokens -= length(self._sent.popleft().tokens) + _SHORTEST_PART

    def is_mixed(self, scales: Scales) -> bool:
        return any(other.scales != scales for other in self._sent)

    def may_load_another(self, sent: _Sent, in_parts: bool) -> bool:
        """The server loads a stored prompt if it can keep a quarter, and its slot has less."""
        others = (other for other in self._sent if other.scales != sent.scales)
        sizes = ((sent.shared_with(other), length(other.tokens)) for other in others)
        risks = [n for n, stored in sizes if 4 * n >= (_SHORTEST_PART if in_parts else stored)]
        if not risks:
            return False
        if self.running or self.in_slot is None or self.in_slot.scales != sent.scales:
            return True
        own = common_length(self.in_slot.tokens, sent.tokens)
        return own < max(risks) or 2 * own < length(sent.tokens)


def _scales(adapters: Any) -> Scales | None:
    try:
        by_id = {int(each.get("id", -1)): float(each.get("scale", 0)) for each in adapters}
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None  # the server will say what is wrong
    return frozenset(item for item in by_id.items() if item[1])


class AdapterCache(Layer):
    per_attempt = True

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        self._histories: WeakKeyDictionary[Instance, _History | None] = WeakKeyDictionary()

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        if call.route not in dialects.DIALECTS:
            return await onward(call, sink)
        if (instance := await instance_of(self.link, call)) not in self._histories:
            has_adapters = instance.flags.matches("--lora(-scaled)?")
            self._histories[instance] = _History() if has_adapters else None
        if (history := self._histories[instance]) is None:
            return await onward(call, sink)
        is_direct = dialects.DIALECTS[call.route].passes_on_fields
        named = call.body.get("lora") if is_direct else None
        adapters = named or await instance.look(self.link, "/lora-adapters", call.headers)
        if (scales := _scales(adapters)) is None:
            return await onward(call, sink)
        prompt, setup = await prompts.prompt_of(self.link, call), instance.setup
        sent = _Sent(scales, pack(prompt.tokens), prompt.exact)
        fields: dict[str, Any] = {}
        if history.is_mixed(scales):
            fields["lora"] = [{"id": a.get("id"), "scale": a.get("scale")} for a in adapters]
            stores_prompts = instance.flags.number("-cram --cache-ram CACHE_RAM", -1) != 0
            if stores_prompts and history.may_load_another(sent, setup.checkpoints > 0):
                record(self.fix_id, "repaired", "read a prompt anew, as another adapter read it")
                fields["cache_prompt"] = False
        history.add(sent)
        history.in_slot = None if history.running else sent
        history.running += 1
        try:
            if is_direct:
                call = call.with_body({**call.body, **fields}) if fields else call
            elif fields and len(prompt.tokens) > 1:  # this leaves the right state in a slot
                reader = Reader(self.link, call)
                if start := await prompt.cut(reader, setup, len(prompt.tokens) - 1):
                    await reader.ask(
                        "/completion", {"prompt": start, **prompts.ONLY_READ, **fields}
                    )
            await onward(call, sink)
        except BaseException:
            history.in_slot = None
            raise
        finally:
            history.running -= 1
