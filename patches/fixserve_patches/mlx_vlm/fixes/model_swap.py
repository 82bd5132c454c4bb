"""An unknown model name unloads the current model, and fails requests that use it.

Looks for the model first, and answers 404 if there is none.
"""

from pathlib import Path
from typing import Any

from fixserve import ApiError, ModuleFix, Proceed, current_exchange
from fixserve.upstream import LazyModule
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.mlx_vlm.state import PROCESS

FIX = ModuleFix(__name__, serving=True, seams=(upstream.UTILS.seam("get_model_path"),))

_utils: Any = LazyModule(upstream.UTILS.path)


@FIX.around(server.getting_model)
def _look_before_unloading(proceed: Proceed[object], /, model_path: str) -> object:
    exchange = current_exchange()
    if exchange is not None:
        with server.noting_errors(exchange):
            _check_exists(model_path, exchange.request.body.get("adapter_path"))
    loaded = proceed()
    PROCESS.loaded_before.add(model_path)
    return loaded


def _check_exists(model: str, adapter: object) -> None:
    """Raise a 404 unless the model and the adapter exist.

    This may download the model, which the server would do next in any case.
    """
    if model not in PROCESS.loaded_before:
        try:
            if not any(_utils.get_model_path(model).glob("*.json")):
                raise FileNotFoundError
        except Exception as error:
            raise _not_found("model", type(error).__name__) from None
    if isinstance(adapter, str) and not Path(adapter).exists():
        raise _not_found("adapter_path", "no such folder")


def _not_found(param: str, cause: str) -> ApiError:
    FIX.record("refused", f"kept the loaded model, since {param} was not found")
    remedy = "GET /health shows the loaded one"
    message = f"The {param} was not found ({cause}). Check its name; {remedy}."
    return ApiError(message, status=404, param=param, code="model_not_found")
