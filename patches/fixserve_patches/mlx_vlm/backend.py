"""How the gateway runs mlx-vlm's server."""

from fixserve.gateway.backend import Backend
from fixserve.gateway.exchange import Headers
from fixserve.gateway.sse import json_object
from fixserve_patches.mlx_vlm.upstream import API_KEY_VARIABLE


class MlxVlm(Backend):
    default_host = "0.0.0.0"

    def wants_gateway(self) -> bool:
        # Its ranks cannot end together as mlx-lm's do, so one must not be restarted alone.
        return super().wants_gateway() and "MLX_RANK" not in self.variables

    def own_headers(self) -> Headers:
        key = self.options("api-key").get("api_key") or self.variables.get(API_KEY_VARIABLE)
        return [("Authorization", f"Bearer {key}")] if key else []

    def is_ready(self, status: int, body: bytes) -> bool:
        return not json_object(body).get("preload_in_progress")

    def computes(self, route: str) -> bool:
        return super().computes(route) or route.endswith(("/responses", "/messages"))
