"""A model that cannot be loaded leaves the loaded one in place."""

import gc
import threading
from typing import Any

from fixserve import ApiError, Fix, Wrap, record
from fixserve_patches.mlx_lm.upstream import SERVER, Wrapped, mx

ID = "mlx-lm.model-swap"


class _Swap(threading.local):
    """`before` is what the provider held, for as long as that can be put back."""

    before: dict[str, Any] | None = None


_swap = _Swap()


def _load_lazily(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    if _swap.before is not None:
        kwargs["lazy"] = True
    return wrapped(*args, **kwargs)


def _load_tokenizer(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    """Several ranks cannot load lazily, but this is their last step before the weights."""
    tokenizer = wrapped(*args, **kwargs)
    if _swap.before is not None and _swap.before["is_distributed"]:
        _let_go()
    return tokenizer


def _let_go() -> None:
    _swap.before = None
    gc.collect()
    mx.clear_cache()


def _load(wrapped: Wrapped, provider: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Build the new model without its weights first, so that two are never in memory."""
    if provider.model is None:
        return wrapped(*args, **kwargs)
    _swap.before, key = dict(vars(provider)), provider.model_key
    try:
        loaded = wrapped(*args, **kwargs)
    except Exception as error:
        vars(provider).update(_swap.before or {})
        record(ID, "refused", f"a model that raised {type(error).__name__} as it was opened")
        raise error if isinstance(error, ApiError) else _not_loaded(error) from None
    finally:
        _swap.before = None
    if provider.model_key != key:
        _let_go()
        _read_weights(provider)
    return loaded


def _read_weights(provider: Any) -> None:
    try:
        models = (provider.model, provider.draft_model)
        mx.eval([model.parameters() for model in models if model is not None])
    except Exception as error:
        provider.model_key = provider.model = provider.draft_model = None
        record(ID, "refused", f"reading a model's weights raised {type(error).__name__}")
        raise _not_loaded(error) from None


def _not_loaded(error: Exception) -> ApiError:
    message = (
        f"The model could not be loaded ({type(error).__name__}: {error}). "
        'Check its name, or send "default_model" for the one that the server started with.'
    )
    return ApiError(message, status=404, param="model", code="model_not_found")


FIX = Fix(
    id=ID,
    symptom="A mistyped model name unloads the model that everyone is using.",
    remedy=(
        "Opens the new model without reading its weights, and lets go of the old one only when "
        "that has worked. Otherwise the request gets 404 and nothing changes."
    ),
    wraps=(
        Wrap(f"{SERVER}:load", _load_lazily, parameters=("lazy",)),
        Wrap("mlx_lm.utils:load_tokenizer", _load_tokenizer),
        Wrap(f"{SERVER}:ModelProvider.load", _load),
    ),
)
