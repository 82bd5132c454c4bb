"""After a request with a seed, replies without one repeat themselves.

Goes back to the server's own random sequence after a seeded request.
"""

from fixserve import ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx_lm.adapter import server, types

FIX = ModuleFix(__name__)


@FIX.around(server.serving_alone)
def _serve(proceed: Proceed[None], /, request: types.QueuedRequest) -> None:
    _, _, arguments = request
    if arguments.seed is None:
        return proceed()
    # This is drawn from MLX's own state, because several ranks must go on sampling alike.
    next_seed = int(mx.random.randint(0, 2**31 - 1).item().real)
    try:
        return proceed()
    finally:
        mx.random.seed(next_seed)
