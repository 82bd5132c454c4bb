"""The model that the server started with has its adapter, by whatever name it is asked for."""

from typing import Any

from fixserve import Fix
from fixserve_patches.mlx_shared.model_names import is_same_model
from fixserve_patches.mlx_vlm.exchange import CURRENT
from fixserve_patches.mlx_vlm.upstream import Wrapped, on_get_model

ID = "mlx-vlm.default-adapter"

# The model and the adapter of the command line, which the server reads once and forgets.
_started_with: list[tuple[str, Any]] = []


def _get_model(wrapped: Wrapped, _: None, /, model_path: str, *args: Any, **kwargs: Any) -> Any:
    adapter, exchange = kwargs.get("adapter_path", args[0] if args else None), CURRENT.get()
    if not _started_with:
        _started_with.append((model_path, None if exchange else adapter))
    own, own_adapter = _started_with[0]
    # A request may ask for the base model, with a null.
    names_one = isinstance(adapter, str) or (exchange and "adapter_path" in exchange.body)
    is_text = kwargs.get("model_kind", "auto") in ("auto", "text_generation")
    if (
        isinstance(own_adapter, str)
        and is_text
        and not names_one
        and is_same_model(model_path, own)
    ):
        kwargs.pop("adapter_path", None)
        return wrapped(own, own_adapter, *args[1:], **kwargs)
    return wrapped(model_path, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="--adapter-path is dropped under another name of the model, or after another model.",
    remedy="Applies it under every name of the model, unless the request has its own adapter_path.",
    serving=True,
    wraps=on_get_model(_get_model),
)
