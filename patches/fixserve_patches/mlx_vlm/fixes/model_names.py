"""default_model gets 404, and another name of the model loads it again with an empty cache.

Takes default_model, no name, every path to the model, its repository and each --alias for one
model.
"""

from fixserve import Changes, ModuleFix, Request, current_exchange
from fixserve.host.activation import current_settings
from fixserve.host.settings import DEFAULT_MODEL
from fixserve.protocol.paths import Body
from fixserve_patches.mlx.model_names import is_same_model
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.mlx_vlm.state import PROCESS

FIX = ModuleFix(__name__, serving=True)


@FIX.at(server.handing_over)
def _name_default_model(request: Request) -> Body | None:
    """Have a request that names no model ask for the default one, if there is one."""
    has_default = PROCESS.default_model is not None or upstream.loaded_model()
    if has_default and request.body.get("model") in (None, ""):
        return {**request.body, "model": DEFAULT_MODEL}
    return None


@FIX.before(server.getting_model)
def _resolve_name(model_path: str, model_kind: str = "auto") -> Changes:
    """Replace any name of the default model or the loaded one with the name that it has here."""
    if model_kind not in server.TEXT_MODEL_KINDS:
        return None
    loaded = upstream.loaded_model()
    if PROCESS.default_model is None and not loaded and not current_exchange():
        PROCESS.default_model = model_path
    is_alias = current_settings().names_own_model(model_path)
    for name in (PROCESS.default_model, loaded):
        if name and (is_alias or is_same_model(model_path, name)):
            return {"model_path": name}
    return None
