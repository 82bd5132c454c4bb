"""How the gateway runs mlx-lm's server."""

from fixserve.gateway.backend import Backend
from fixserve_patches.mlx_lm.upstream import OUT_OF_STEP


class MlxLm(Backend):
    def listens(self) -> bool:
        return self.variables.get("MLX_RANK", "0") == "0"

    def restarts_after(self, status: int) -> bool:
        # A rank that cannot start has to end mlx.launch, or the others would wait for it.
        return "MLX_RANK" not in self.variables or status < 0 or status == OUT_OF_STEP
