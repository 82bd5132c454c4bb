"""Finds out how far the running requests have got, when somebody looks at the status."""

import asyncio
from weakref import WeakValueDictionary

from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.journal.entries import JOURNAL
from fixserve.journal.reporting import report
from fixserve.protocol.paths import at, objects_in
from fixserve_patches.llama_server.adapter.instance import instance_of
from fixserve_patches.llama_server.adapter.prompts import prompt_of


class Prefills:
    def __init__(self) -> None:
        self.sent = WeakValueDictionary[int, GatewayRequest]()
        self._looking: asyncio.Future[None] | None = None

    async def look(self, child: ChildClient) -> None:
        """Older builds answer only between two batches, so a look may serve the next status."""
        if self._looking is None or self._looking.done():
            self._looking = asyncio.ensure_future(self._look(child))
        await asyncio.wait([self._looking])

    async def _look(self, child: ChildClient) -> None:
        requests = [
            request for entry in JOURNAL.running() if (request := self.sent.get(entry.number))
        ]
        for model in {str(request.body.get("model")) for request in requests} if requests else ():
            own = next(request for request in requests if str(request.body.get("model")) == model)
            instance = await instance_of(child, own)
            alike = [c for c in requests if not instance.name or c.body.get("model") == model]
            slots = objects_in(await instance.look(child, "/slots", own.headers))
            busy = sorted((s for s in slots if s.get("is_processing")), key=lambda s: s["id_task"])
            # Slots do not name their requests, but both come in the order of their arrival.
            for request, slot in zip(alike, busy, strict=False):
                report(request.state.number, has_begun=True)
                if (prompt := await prompt_of(child, request, blame=False)).exact:
                    read = slot.get("n_prompt_tokens_processed", 0)
                    read += slot.get("n_prompt_tokens_cache", 0)
                    is_done = at(slot, ("next_token", 0, "n_decoded"))
                    read = prompt.size if is_done else min(read, prompt.size - 1)
                    report(request.state.number, prompt=prompt.size, read=read)
            if not instance.name:
                return
