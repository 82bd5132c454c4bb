"""Build 9222 aborts when its MTP draft meets an image. It then runs on without that draft.

The flags alone are no reason to give up the draft: text is served well, and other builds may be.
A router's flags cannot be changed without ending its other models, so there the image is refused.
"""

import asyncio
import signal
from collections.abc import AsyncIterator
from typing import cast

from fixserve import Chunk, refusal, set_note
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve_patches.llama_server.adapter.dialects import RENDER_ROUTE
from fixserve_patches.llama_server.adapter.instance import Instance, chosen_instance
from fixserve_patches.llama_server.adapter.prompts import has_media
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.llama_server.backend import LlamaServer

_MTP = "draft-mtp"
_LAST_KNOWN_TO_ABORT = 9222


class MtpImages(Layer):
    """Watches for an abort while a model with that draft reads an image."""

    place = Place.ATTEMPT

    def applies_to_model(self, model: Instance) -> bool:
        return _MTP in model.flags.kinds_of_draft() and is_numbered(self.backend.version)

    def applies_to(self, request: GatewayRequest) -> bool:
        only_renders = request.route.endswith(("_tokens", RENDER_ROUTE))
        return not only_renders and has_media(request, chosen_instance(request).setup)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        instance = chosen_instance(request)

        def give_up_the_draft(ended: "asyncio.Future[int]") -> None:
            if ended.result() == -signal.SIGABRT:
                cast(LlamaServer, self.backend).leave_out_draft(_MTP)
                set_note(self.fix_id, f"{_MTP} is off, as this build aborted over an image with it")

        if instance.setup.is_router:
            self._refuse_on_a_known_build(self.backend.version)
        else:
            instance.process.ended.add_done_callback(give_up_the_draft)
        try:
            async for chunk in call_next(request):
                yield chunk
        finally:
            instance.process.ended.remove_done_callback(give_up_the_draft)

    def _refuse_on_a_known_build(self, version: str) -> None:
        if version.isdigit() and int(version) <= _LAST_KNOWN_TO_ABORT:
            message = (
                f"Build {version} aborts on an image with --spec-type {_MTP}. Load this model "
                "without that draft, or use a later build."
            )
            raise refusal(self.fix_id, "messages", message, code="image_not_supported")
