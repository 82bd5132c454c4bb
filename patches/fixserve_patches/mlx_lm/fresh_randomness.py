"""A request's seed holds for that request alone."""

from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.upstream import RESPONDER, Wrapped, mx

ID = "mlx-lm.fresh-randomness"


def _serve_single(wrapped: Wrapped, _: Any, /, request: Any, *args: Any, **kwargs: Any) -> Any:
    if request[2].seed is None:
        return wrapped(request, *args, **kwargs)
    # Drawn from MLX's own state, because several ranks must go on sampling alike.
    afterwards = mx.random.randint(0, 2**31 - 1).item()
    try:
        return wrapped(request, *args, **kwargs)
    finally:
        mx.random.seed(afterwards)


FIX = Fix(
    id=ID,
    symptom="After a request with a seed, replies without one repeat themselves.",
    remedy="Goes back to the server's own random sequence after a seeded request.",
    wraps=(Wrap(f"{RESPONDER}._serve_single", _serve_single, parameters=("request",)),),
)
