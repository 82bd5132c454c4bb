"""Says how the gateway runs mlx-lm's server."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fixserve.gateway.backend import Backend
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.launcher import Address
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.sse import json_object
from fixserve_patches.mlx.adapter.core import is_an_mpi_rank
from fixserve_patches.mlx.wrong_format import refuse_a_gguf
from fixserve_patches.mlx_lm.adapter.peers import OUT_OF_STEP
from fixserve_patches.mlx_lm.fixes.graceful_decode.health import LOADING, NOT_LOADED


class MlxLm(Backend):
    catches_interrupt = False
    compute_error = re.compile(
        rb'"(generation_failed|out_of_memory|invalid_model_output)"|generation thread died'
    )

    def wants_gateway(self) -> bool:
        return super().wants_gateway() and not is_an_mpi_rank(self.variables)

    def can_sleep(self) -> bool:
        return "MLX_RANK" not in self.variables

    def refusal_to_start(self) -> int | None:
        refuse_a_gguf(self.options("model").get("model", ""))
        return None

    def listens(self) -> bool:
        return self.variables.get("MLX_RANK", "0") == "0"

    def restarts_after(self, status: int) -> bool:
        # A rank that cannot start has to end mlx.launch, or the others would wait for it.
        return "MLX_RANK" not in self.variables or status < 0 or status == OUT_OF_STEP

    def address(self) -> Address:
        return replace(super().address(), dual_stack=True)

    def keys(self) -> Sequence[str]:
        return ()

    def is_ready(self, status: int, body: bytes) -> bool:
        return json_object(body).get("reason") != LOADING

    async def cannot_compute(self, child: ChildClient, request: GatewayRequest) -> bool:
        """The server tries its model on one token before it fails a request."""
        status, answer = await child.probe("/health", request.headers)
        reason = str(json_object(answer).get("reason"))
        return status == 503 and not reason.startswith((LOADING, NOT_LOADED))
