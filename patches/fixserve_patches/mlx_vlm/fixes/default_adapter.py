"""--adapter-path is dropped under another name of the model, or after another model.

Applies it under every name of the model, unless the request has its own adapter_path.
"""

from fixserve import Changes, ModuleFix, current_exchange
from fixserve_patches.mlx.model_names import is_same_model
from fixserve_patches.mlx_vlm.adapter.server import TEXT_MODEL_KINDS, getting_model
from fixserve_patches.mlx_vlm.state import PROCESS, ModelAndAdapter

FIX = ModuleFix(__name__, serving=True)


@FIX.before(getting_model)
def _add_adapter(model_path: str, adapter_path: object = None, model_kind: str = "auto") -> Changes:
    """Add the command line's adapter, which the server reads once and forgets, to its model."""
    exchange = current_exchange()
    adapter = adapter_path if isinstance(adapter_path, str) else None
    if PROCESS.first_load is None:
        PROCESS.first_load = ModelAndAdapter(model_path, None if exchange else adapter)
    default = PROCESS.first_load
    if not default.adapter or model_kind not in TEXT_MODEL_KINDS:
        return None
    # A request may also ask for the base model, with a null.
    if adapter is not None or (exchange and "adapter_path" in exchange.request.body):
        return None
    if not is_same_model(model_path, default.model):
        return None
    return {"model_path": default.model, "adapter_path": default.adapter}
