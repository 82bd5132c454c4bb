"""How the gateway runs mlx-lm's server."""

from fixserve.gateway.backend import Backend


class MlxLm(Backend):
    def wants_gateway(self) -> bool:
        # Under mlx.launch, a rank that restarted alone would leave the others waiting for good.
        return super().wants_gateway() and "MLX_RANK" not in self.variables
