"""How the gateway runs mlx-vlm's server."""

from fixserve.gateway.exchange import Headers
from fixserve.gateway.sse import json_object
from fixserve_patches.mlx_lm.backend import MlxLm
from fixserve_patches.mlx_vlm.upstream import API_KEY_VARIABLE


class MlxVlm(MlxLm):
    default_host = "0.0.0.0"

    def own_headers(self) -> Headers:
        key = self.options("api-key").get("api_key") or self.variables.get(API_KEY_VARIABLE)
        return [("Authorization", f"Bearer {key}")] if key else []

    def is_ready(self, status: int, body: bytes) -> bool:
        return not json_object(body).get("preload_in_progress")

    def computes(self, route: str) -> bool:
        return super().computes(route) or route.endswith(("/responses", "/messages"))
