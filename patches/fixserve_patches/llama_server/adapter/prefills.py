"""Finds out how far the running requests have got, when somebody looks at the status."""

import asyncio
from collections.abc import Sequence
from weakref import WeakValueDictionary

from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.journal.entries import JOURNAL
from fixserve.journal.reporting import report
from fixserve.protocol.paths import Body, at, objects_in
from fixserve_patches.llama_server.adapter.instance import Instance, instance_of
from fixserve_patches.llama_server.adapter.prompts import prompt_of


class Prefills:
    """Reports the progress of the requests that were `sent`, which it holds by their numbers."""

    def __init__(self) -> None:
        self.sent = WeakValueDictionary[int, GatewayRequest]()
        self._looking: asyncio.Future[None] | None = None

    async def look(self, child: ChildClient) -> None:
        """Ask the server, unless an earlier question is still open.

        Older builds answer only between two batches, so the answer may serve the next status.
        """
        if self._looking is None or self._looking.done():
            self._looking = asyncio.ensure_future(self._look(child))
        await asyncio.wait([self._looking])

    async def _look(self, child: ChildClient) -> None:
        known = (self.sent.get(entry.number) for entry in JOURNAL.running())
        requests = [request for request in known if request is not None]
        for model in {_model_of(request) for request in requests}:
            of_model = [request for request in requests if _model_of(request) == model]
            instance = await instance_of(child, of_model[0])
            if not instance.name:  # only a router heeds the name
                await _report_on(child, instance, requests)
                return
            await _report_on(child, instance, of_model)


def _model_of(request: GatewayRequest) -> str:
    return str(request.body.get("model"))


async def _report_on(
    child: ChildClient, instance: Instance, requests: Sequence[GatewayRequest]
) -> None:
    """Report the progress of those of an instance's requests that have a slot."""
    slots = objects_in(await instance.look(child, "/slots", requests[0].headers))
    busy = [slot for slot in slots if slot.get("is_processing")]
    busy.sort(key=lambda slot: slot["id_task"])
    # Slots do not name their requests, but both come in the order of their arrival.
    for request, slot in zip(requests, busy, strict=False):
        report(request.state.number, has_begun=True)
        prompt = await prompt_of(child, request, blame=False)
        if prompt.exact:
            report(request.state.number, prompt=prompt.size, read=_tokens_read(slot, prompt.size))


def _tokens_read(slot: Body, prompt_size: int) -> int:
    """Return how far a slot's prefill is. It is complete only once a token has been generated."""
    if at(slot, ("next_token", 0, "n_decoded")):
        return prompt_size
    read: int = slot.get("n_prompt_tokens_processed", 0) + slot.get("n_prompt_tokens_cache", 0)
    return min(read, prompt_size - 1)
