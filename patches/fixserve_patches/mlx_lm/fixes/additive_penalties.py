"""Presence and frequency penalties, for the releases that ignore them."""

from fixserve import Fix
from fixserve.serving.pipeline import current_exchange
from fixserve_patches.features.mlx.adapter.core import Processor
from fixserve_patches.features.mlx.processors import additive_penalties
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter.server import making_processors, submitting

ID = "mlx-lm.additive-penalties"


def _submit(
    wrapped: Wrapped[object],
    _: object,
    /,
    request: object,
    generation_args: object,
    *args: object,
    **kwargs: object,
) -> object:
    # Plain values, because the other ranks are sent a copy.
    body = exchange.request.body if (exchange := current_exchange()) else {}
    names = (name for name in body if name.startswith(("presence_", "frequency_")))
    vars(generation_args)["fixserve_penalties"] = {name: body[name] for name in names}
    return wrapped(request, generation_args, *args, **kwargs)


def _add(wrapped: Wrapped[list[Processor]], _: None, /, args: object) -> list[Processor]:
    return wrapped(args) + additive_penalties(getattr(args, "fixserve_penalties", {}))


FIX = Fix(
    id=ID,
    symptom="presence_penalty and frequency_penalty are silently ignored.",
    remedy="Applies them, with the windows and the default of later releases.",
    affects="<0.31",
    wraps=(submitting(_submit), making_processors(_add)),
)
