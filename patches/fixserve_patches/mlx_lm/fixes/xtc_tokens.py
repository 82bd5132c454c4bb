"""XTC sampling works."""

from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.features.upstream import Wrapped

ID = "mlx-lm.xtc-tokens"


def _make_sampler(wrapped: Wrapped[object], _: None, /, *args: object, **kwargs: Any) -> object:
    if special := kwargs.get("xtc_special_tokens"):
        groups = (item if isinstance(item, list) else [item] for item in special)
        kwargs["xtc_special_tokens"] = [t for group in groups for t in group if t is not None]
    return wrapped(*args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="Any request with xtc_probability above 0 ends the server.",
    remedy="Flattens the nested list of protected tokens that the server gives the sampler.",
    affects="<0.32",
    wraps=(
        Wrap("mlx_lm.sample_utils:make_sampler", _make_sampler, parameters=("xtc_special_tokens",)),
    ),
)
