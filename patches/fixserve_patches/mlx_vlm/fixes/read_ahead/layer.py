"""The gateway's part of `read-ahead` that differs on mlx-vlm."""

from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve_patches.gateway.read_ahead import ReadAheadAttempt, Reading


class AsAStream(ReadAheadAttempt):
    """Asks for a stream. After any other reply the server stands still to collect its garbage."""

    async def read(self, request: GatewayRequest, reading: Reading, call_next: CallNext) -> None:
        await super().read(request.with_fields(stream=True), reading, call_next)
