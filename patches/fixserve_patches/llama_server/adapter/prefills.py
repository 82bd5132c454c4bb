"""Finds out how far the running requests have got, when somebody looks at the status."""

import asyncio
from weakref import WeakValueDictionary

from fixserve.gateway.backend import Call, ChildClient
from fixserve.journal.entries import JOURNAL
from fixserve.journal.reporting import report
from fixserve.protocol.paths import at, objects_in
from fixserve_patches.llama_server.adapter.instance import instance_of
from fixserve_patches.llama_server.adapter.prompts import prompt_of


class Prefills:
    def __init__(self) -> None:
        self.sent = WeakValueDictionary[int, Call]()
        self._looking: asyncio.Future[None] | None = None

    async def look(self, link: ChildClient) -> None:
        """Older builds answer only between two batches, so a look may serve the next status."""
        if self._looking is None or self._looking.done():
            self._looking = asyncio.ensure_future(self._look(link))
        await asyncio.wait([self._looking])

    async def _look(self, link: ChildClient) -> None:
        calls = [call for entry in JOURNAL.running() if (call := self.sent.get(entry.number))]
        for model in {str(call.body.get("model")) for call in calls} if calls else ():
            own = next(call for call in calls if str(call.body.get("model")) == model)
            instance = await instance_of(link, own)
            alike = [c for c in calls if not instance.name or c.body.get("model") == model]
            slots = objects_in(await instance.look(link, "/slots", own.headers))
            busy = sorted((s for s in slots if s.get("is_processing")), key=lambda s: s["id_task"])
            # Slots do not name their requests, but both come in the order of their arrival.
            for call, slot in zip(alike, busy, strict=False):
                report(call.state.number, has_begun=True)
                if (prompt := await prompt_of(link, call, blame=False)).exact:
                    read = slot.get("n_prompt_tokens_processed", 0)
                    read += slot.get("n_prompt_tokens_cache", 0)
                    is_done = at(slot, ("next_token", 0, "n_decoded"))
                    read = prompt.size if is_done else min(read, prompt.size - 1)
                    report(call.state.number, prompt=prompt.size, read=read)
            if not instance.name:
                return
