"""A request for a model that does not exist leaves the loaded one in place."""

from pathlib import Path
from typing import Any

from fixserve import ApiError, Fix, record
from fixserve.serving.pipeline import current_exchange
from fixserve_patches.features.upstream import LazyModule, Wrapped
from fixserve_patches.mlx_vlm.adapter.server import getting_model, noting_errors
from fixserve_patches.mlx_vlm.adapter.upstream import UTILS

ID = "mlx-vlm.model-swap"

_utils: Any = LazyModule(UTILS.path)
_loaded_before: set[str] = set()


def _get_model(
    wrapped: Wrapped[object], _: None, /, model_path: str, *args: object, **kwargs: object
) -> object:
    if (exchange := current_exchange()) is not None:
        with noting_errors(exchange):
            _check_exists(model_path, exchange.request.body.get("adapter_path"))
    loaded = wrapped(model_path, *args, **kwargs)
    _loaded_before.add(model_path)
    return loaded


def _check_exists(model: str, adapter: object) -> None:
    """The server would download the model next in any case."""
    try:
        if model not in _loaded_before and not any(_utils.get_model_path(model).glob("*.json")):
            raise FileNotFoundError
    except Exception as error:
        raise _not_found("model", type(error).__name__) from None
    if isinstance(adapter, str) and not Path(adapter).exists():
        raise _not_found("adapter_path", "no such folder")


def _not_found(param: str, cause: str) -> ApiError:
    record(ID, "refused", f"kept the loaded model, since {param} was not found")
    message = (
        f"The {param} was not found ({cause}). Check its name; GET /health shows the loaded one."
    )
    return ApiError(message, status=404, param=param, code="model_not_found")


FIX = Fix(
    id=ID,
    symptom="An unknown model name unloads the current model, and fails requests that use it.",
    remedy="Looks for the model first, and answers 404 if there is none.",
    serving=True,
    seams=(UTILS.seam("get_model_path"),),
    wraps=(getting_model(_get_model),),
)
