"""A request's seed holds for that request alone."""

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.core import mx
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter.server import serving_alone
from fixserve_patches.mlx_lm.adapter.types import QueuedRequest

ID = "mlx-lm.fresh-randomness"


def _serve(
    wrapped: Wrapped[None], _: object, /, request: QueuedRequest, *args: object, **kw: object
) -> None:
    if request[2].seed is None:
        return wrapped(request, *args, **kw)
    # Drawn from MLX's own state, because several ranks must go on sampling alike.
    afterwards = int(mx.random.randint(0, 2**31 - 1).item().real)
    try:
        return wrapped(request, *args, **kw)
    finally:
        mx.random.seed(afterwards)


FIX = Fix(
    id=ID,
    symptom="After a request with a seed, replies without one repeat themselves.",
    remedy="Goes back to the server's own random sequence after a seeded request.",
    wraps=(serving_alone(_serve),),
)
