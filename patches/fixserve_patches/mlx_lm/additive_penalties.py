"""Presence and frequency penalties, for the releases that ignore them."""

from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.checks.fields import Fields
from fixserve_patches.mlx_lm.exchange import current_body
from fixserve_patches.mlx_lm.upstream import RESPONDER, SERVER, Wrapped, mx

ID = "mlx-lm.additive-penalties"
_DEFAULT_WINDOW = 20


def _generate(
    wrapped: Wrapped, _: Any, /, request: Any, generation_args: Any, *args: Any, **kwargs: Any
) -> Any:
    fields = Fields(current_body())
    generation_args.logits.additive = [
        (kind == "frequency", penalty, _DEFAULT_WINDOW if window is None else window)
        for kind in ("presence", "frequency")
        if (penalty := fields.number(f"{kind}_penalty", -100, 1e9))
        for window in [fields.integer(f"{kind}_context_size", 0)]
    ]
    return wrapped(request, generation_args, *args, **kwargs)


def _make_processors(wrapped: Wrapped, _: None, /, args: Any) -> Any:
    return wrapped(args) + [_penalty(*spec) for spec in getattr(args.logits, "additive", ())]


def _penalty(per_occurrence: bool, penalty: float, window: int) -> Wrapped:
    def process(tokens: Any, logits: Any) -> Any:
        counts = mx.zeros(logits.shape[-1]).at[tokens[-window:]].add(1)
        weights = counts if per_occurrence else mx.minimum(counts, 1)
        return logits - (penalty * weights).astype(logits.dtype)

    return process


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
