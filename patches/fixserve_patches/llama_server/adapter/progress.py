"""Tells from the server's slots whether its model is getting on."""

import asyncio
from typing import Any

from fixserve.gateway.child_client import ChildClient
from fixserve.protocol.chunk import Headers
from fixserve_patches.llama_server.adapter.router import route_for

_PREFILL_COUNTER = "n_prompt_tokens_processed"
_COUNTERS = ("id_task", "n_prompt_tokens", _PREFILL_COUNTER, "next_token")
_IN_ONE_BATCH = "in one batch"


class SlotWatch:
    """Watches `/slots`, of a router's `model` if one is named.

    It can tell nothing with `--no-slots`, or while the model loads.
    """

    def __init__(self, model: str | None = None) -> None:
        self._model = model
        self._asking: asyncio.Future[Any] | None = None
        self._answers = 0

    async def progress(self, child: ChildClient, headers: Headers) -> object:
        """Return a value that changes with each step of the model, or None if that is unknown."""
        # The question stays open from one look to the next, since a batch may outlast them.
        if self._asking is None:
            slots_route = route_for(self._model, "/slots")
            self._asking = asyncio.ensure_future(child.look(slots_route, headers))
        asking = self._asking
        await asyncio.wait([asking], timeout=child.settings.stall_seconds / 16)
        if not asking.done():
            props = await child.look(route_for(self._model, "/props"), headers) or {}
            is_awake = props.get("endpoint_slots") and not props.get("is_sleeping")
            return (self._answers, _IN_ONE_BATCH) if is_awake else None
        self._asking = None
        self._answers += 1
        slots = asking.result() if isinstance(asking.result(), list) else []
        busy = [slot for slot in slots if slot.get("is_processing")]
        # Builds without the counter answer only between two batches. Later ones answer during one.
        counting = [slot for slot in busy if _PREFILL_COUNTER in slot]
        return [[slot.get(name) for name in _COUNTERS] for slot in counting] or None
