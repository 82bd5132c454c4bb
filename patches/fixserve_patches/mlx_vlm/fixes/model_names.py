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

FIX = ModuleFix(__name__, serving=True)

# The model of the command line, which the server reads once and forgets.
_started_with: list[str] = []


@FIX.at(server.handing_over)
def _name_one(request: Request) -> Body | None:
    has_default = _started_with or upstream.loaded_model()
    is_missing = has_default and request.body.get("model") in (None, "")
    return {**request.body, "model": DEFAULT_MODEL} if is_missing else None


@FIX.before(server.getting_model)
def _get_model(model_path: str, model_kind: str = "auto") -> Changes:
    if model_kind not in ("auto", "text_generation"):
        return None
    loaded, is_alias = upstream.loaded_model(), current_settings().names_own_model(model_path)
    if not (_started_with or loaded or current_exchange()):
        _started_with.append(model_path)
    known = (name for name in (*_started_with, loaded) if name)
    own = next((name for name in known if is_alias or is_same_model(model_path, name)), None)
    return {"model_path": own} if own else None
