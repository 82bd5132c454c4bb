"""Build 9222 aborts when its MTP draft meets an image. It then runs on without that draft.

The flags alone are no reason to give up the draft: text is served well, and other builds may be.
A router's flags cannot be changed without ending its other models, so there the image is refused.
"""

import asyncio
import signal
from typing import cast

from fixserve import refusal, set_note
from fixserve.gateway.backend import Call, Layer, Relay, Sink
from fixserve_patches.llama_server.adapter.instance import instance_of
from fixserve_patches.llama_server.adapter.prompts import has_media
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.llama_server.backend import LlamaServer

_MTP = "draft-mtp"
_LAST_KNOWN_TO_ABORT = 9222


class MtpImages(Layer):
    per_attempt = True

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        backend = cast(LlamaServer, self.backend)
        instance = await instance_of(self.link, call)
        is_exposed = _MTP in instance.flags.kinds_of_draft() and is_numbered(backend.version)
        only_renders = call.route.endswith(("_tokens", "/apply-template"))
        if only_renders or not (is_exposed and has_media(call, instance.setup)):
            await onward(call, sink)
            return
        if instance.setup.is_router:
            self._refuse_on_a_known_build(backend.version)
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

    def _refuse_on_a_known_build(self, version: str) -> None:
        if version.isdigit() and int(version) <= _LAST_KNOWN_TO_ABORT:
            message = (
                f"Build {version} aborts on an image with --spec-type {_MTP}. Load this model "
                "without that draft, or use a later build."
            )
            raise refusal(self.fix_id, "messages", message, code="image_not_supported")
