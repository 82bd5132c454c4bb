"""--adapter-path is dropped under another name of the model, or after another model.

Applies it under every name of the model, unless the request has its own adapter_path.
"""

from fixserve import Changes, ModuleFix, current_exchange
from fixserve_patches.mlx.model_names import is_same_model
from fixserve_patches.mlx_vlm.adapter.server import getting_model

FIX = ModuleFix(__name__, serving=True)

# The model and the adapter of the command line, which the server reads once and forgets.
_started_with: list[tuple[str, str | None]] = []


@FIX.before(getting_model)
def _get_model(model_path: str, adapter_path: object = None, model_kind: str = "auto") -> Changes:
    adapter, exchange = adapter_path if isinstance(adapter_path, str) else None, current_exchange()
    if not _started_with:
        _started_with.append((model_path, None if exchange else adapter))
    own, own_adapter = _started_with[0]
    # A request may ask for the base model, with a null.
    names_one = adapter is not None or (exchange and "adapter_path" in exchange.request.body)
    is_text = model_kind in ("auto", "text_generation")
    if own_adapter and is_text and not names_one and is_same_model(model_path, own):
        return {"model_path": own, "adapter_path": own_adapter}
    return None
