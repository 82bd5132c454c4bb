"""Presence and frequency penalties, for the releases that ignore them."""

from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.exchange import current_body
from fixserve_patches.mlx_lm.upstream import RESPONDER, SERVER, Wrapped
from fixserve_patches.mlx_shared.processors import additive_penalties

ID = "mlx-lm.additive-penalties"


def _generate(
    wrapped: Wrapped, _: Any, /, request: Any, generation_args: Any, *args: Any, **kwargs: Any
) -> Any:
    # Plain values, because the other ranks are sent a copy.
    names = (name for name in current_body() if name.startswith(("presence_", "frequency_")))
    generation_args.logits.additive = {name: current_body()[name] for name in names}
    return wrapped(request, generation_args, *args, **kwargs)


def _make_processors(wrapped: Wrapped, _: None, /, args: Any) -> Any:
    return wrapped(args) + additive_penalties(getattr(args.logits, "additive", {}))


FIX = Fix(
    id=ID,
    symptom="presence_penalty and frequency_penalty are silently ignored.",
    remedy="Applies them, with the windows and the default of later releases.",
    affects="<0.31",
    wraps=(
        Wrap(f"{RESPONDER}.generate", _generate, parameters=("request", "generation_args")),
        Wrap(f"{SERVER}:_make_logits_processors", _make_processors, parameters=("args",)),
    ),
)
