"""The model that the server started with has its adapter, by whatever name it is asked for."""

from typing import Any

from fixserve import Fix
from fixserve.serving.pipeline import current_exchange
from fixserve_patches.features.mlx.model_names import is_same_model
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_vlm.adapter.server import getting_model

ID = "mlx-vlm.default-adapter"

# The model and the adapter of the command line, which the server reads once and forgets.
_started_with: list[tuple[str, str | None]] = []


def _get_model(
    wrapped: Wrapped[object], _: None, /, model_path: str, *args: object, **kwargs: Any
) -> object:
    adapter, exchange = kwargs.get("adapter_path", args[0] if args else None), current_exchange()
    if not _started_with:
        is_its_own = isinstance(adapter, str) and not exchange
        _started_with.append((model_path, adapter if is_its_own else None))
    own, own_adapter = _started_with[0]
    # A request may ask for the base model, with a null.
    names_one = isinstance(adapter, str) or (exchange and "adapter_path" in exchange.request.body)
    is_text = kwargs.get("model_kind", "auto") in ("auto", "text_generation")
    if own_adapter and is_text and not names_one and is_same_model(model_path, own):
        kwargs.pop("adapter_path", None)
        return wrapped(own, own_adapter, *args[1:], **kwargs)
    return wrapped(model_path, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="--adapter-path is dropped under another name of the model, or after another model.",
    remedy="Applies it under every name of the model, unless the request has its own adapter_path.",
    serving=True,
    wraps=(getting_model(_get_model),),
)
