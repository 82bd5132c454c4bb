"""After a request with a seed, replies without one repeat themselves.

Goes back to the server's own random sequence after a seeded request.
"""

from fixserve import ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx_lm.adapter import server, types

FIX = ModuleFix(__name__)


@FIX.around(server.serving_alone)
def _serve(proceed: Proceed[None], /, request: types.QueuedRequest) -> None:
    if request[2].seed is None:
        return proceed()
    # Drawn from MLX's own state, because several ranks must go on sampling alike.
    afterwards = int(mx.random.randint(0, 2**31 - 1).item().real)
    try:
        return proceed()
    finally:
        mx.random.seed(afterwards)
