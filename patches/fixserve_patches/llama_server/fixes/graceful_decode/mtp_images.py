"""Build 9222 aborts when its MTP draft meets an image. It then runs on without that draft.

The flags alone are no reason to give up the draft: text is served well, and other builds may be.
"""

import asyncio
import signal
from typing import cast

from fixserve import set_note
from fixserve.gateway.backend import Call, Layer, Relay, Sink
from fixserve_patches.llama_server.adapter.instance import setup_of
from fixserve_patches.llama_server.adapter.prompts import has_media
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.llama_server.backend import LlamaServer

_MTP = "draft-mtp"


class MtpImages(Layer):
    per_attempt = True

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        backend = cast(LlamaServer, self.backend)
        is_exposed = _MTP in backend.flags.kinds_of_draft() and is_numbered(backend.version)
        if not (is_exposed and has_media(call, await setup_of(self.link, call))):
            await onward(call, sink)
            return

        def give_up_the_draft(ended: "asyncio.Future[int]") -> None:
            if ended.result() == -signal.SIGABRT:
                backend.leave_out_draft(_MTP)
                set_note(self.fix_id, f"{_MTP} is off, as this build aborted over an image with it")

        child = await self.link.supervisor.ready()
        child.ended.add_done_callback(give_up_the_draft)
        try:
            await onward(call, sink)
        finally:
            child.ended.remove_done_callback(give_up_the_draft)
