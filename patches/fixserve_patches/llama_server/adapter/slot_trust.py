"""Knows which of llama-server's slots hold only what may be written to disk.

The server writes a slot's file itself, so this must be known beforehand. It does not tell which
slot served a request, but it numbers its tasks in order and lists the latest of each slot. A slot
is trusted if that task began while only trusted requests were running.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fixserve.gateway.child_client import ChildClient
from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.llama_server.adapter.slot_files import Slots


class SlotTrust:
    """The trusted tasks of one model. It outlives a restart, as a running request does.

    An untrusted request cannot begin while `lock` is held, so slots are saved under that lock.
    """

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        # Until this is set, every slot is trusted and the server is never asked about its tasks.
        self.has_seen_untrusted = False
        self._untrusted_running = 0
        self._instance: Instance | None = None
        self._trusted_tasks: set[int] = set()
        # Each task with a higher number is trusted too. None means that no later one is.
        self._trusted_above: int | None = None

    @asynccontextmanager
    async def untrusted_request(self, slots: Slots) -> AsyncIterator[None]:
        """Run a request whose state must not be saved, such as a private one."""
        self._untrusted_running += 1
        try:
            async with self.lock:
                self._follow(slots.instance)
                if not self.has_seen_untrusted or self._trusted_above is not None:
                    tasks = [slot.task for slot in await slots.listed() or ()]
                    self._trusted_tasks = set(filter(self._is_trusted, tasks))
                self.has_seen_untrusted = True
                self._trusted_above = None
            yield
        finally:
            self._untrusted_running -= 1

    async def before_trusted_request(self, slots: Slots) -> None:
        """Trust the tasks from now on, if no untrusted request is left. Hold `lock` for this."""
        self._follow(slots.instance)
        if not self.has_seen_untrusted or self._trusted_above is not None:
            return
        if self._untrusted_running:
            return
        listed = await slots.listed()
        # The server may still work on a request whose client has left, or have it in its queue.
        if listed is not None and not any(slot.is_busy for slot in listed):
            self._trusted_above = max((slot.task for slot in listed), default=-1)

    def after_failed_request(self) -> None:
        """Trust no slot. A task that fails early numbers a slot, but leaves what that held."""
        self._distrust_all()

    def after_unknown_request(self) -> None:
        """Note a request that the gateway only pipes through, and that may fill a slot."""
        self.has_seen_untrusted = True
        self._distrust_all()

    async def trusted_slots(self, slots: Slots) -> dict[int, int | None]:
        """Return each idle, trusted slot with its task, if known. Hold `lock` for this."""
        if self.has_seen_untrusted and slots.instance is not self._instance:
            return {}
        await self.before_trusted_request(slots)
        listed = await slots.listed()
        if listed is None:
            # With --no-slots, nothing tells one slot from another.
            count = 0 if self.has_seen_untrusted else slots.instance.setup.slots
            return dict.fromkeys(range(count))
        used = [slot for slot in listed if slot.task >= 0 and not slot.is_busy]
        return {slot.id: slot.task for slot in used if self._is_trusted(slot.task)}

    def _is_trusted(self, task: int) -> bool:
        if not self.has_seen_untrusted or task in self._trusted_tasks:
            return True
        return self._trusted_above is not None and task > self._trusted_above

    def _follow(self, instance: Instance) -> None:
        """Start anew if the instance has changed, since a new process numbers its tasks from 0."""
        if instance is not self._instance:
            self._instance = instance
            self._distrust_all()

    def _distrust_all(self) -> None:
        self._trusted_tasks = set()
        self._trusted_above = None


@dataclass
class _Trusts:
    by_model: defaultdict[str | None, SlotTrust] = field(
        default_factory=lambda: defaultdict(SlotTrust)
    )


def trust_by_model(child: ChildClient) -> defaultdict[str | None, SlotTrust]:
    """Return the gateway's record for each of a router's models, or for None without a router."""
    return child.state.get(_Trusts).by_model
