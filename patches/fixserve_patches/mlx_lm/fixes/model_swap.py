"""A model that cannot be loaded leaves the loaded one in place."""

import gc

from fixserve import ApiError, Fix, record
from fixserve_patches.features.mlx.adapter.core import mx
from fixserve_patches.features.upstream import Scoped, Wrapped
from fixserve_patches.mlx_lm.adapter.server import loading
from fixserve_patches.mlx_lm.adapter.types import ModelProvider
from fixserve_patches.mlx_lm.adapter.upstream import SERVER, UTILS

ID = "mlx-lm.model-swap"

# What the provider held, for as long as that can be put back.
_before = Scoped[dict[str, object]]()


def _load_lazily(wrapped: Wrapped[object], _: None, /, *args: object, **kwargs: object) -> object:
    if _before.get():
        kwargs["lazy"] = True
    return wrapped(*args, **kwargs)


def _load_tokenizer(wrapped: Wrapped[object], _: None, /, *args: object, **kw: object) -> object:
    """Several ranks cannot load lazily, but this is their last step before the weights."""
    tokenizer = wrapped(*args, **kw)
    if (before := _before.get()) and before["is_distributed"]:
        _let_go(before)
    return tokenizer


def _let_go(before: dict[str, object]) -> None:
    before.clear()
    gc.collect()
    mx.clear_cache()


def _load(
    wrapped: Wrapped[object], provider: ModelProvider, /, *args: object, **kw: object
) -> object:
    """Build the new model without its weights first, so that two are never in memory."""
    if provider.model is None:
        return wrapped(*args, **kw)
    key = provider.model_key
    with _before.set(dict(vars(provider))) as before:
        try:
            loaded = wrapped(*args, **kw)
        except Exception as error:
            vars(provider).update(before)
            before.clear()  # the error's traceback holds it
            record(ID, "refused", f"a model that raised {type(error).__name__} as it was opened")
            raise error if isinstance(error, ApiError) else _not_loaded(error) from None
    if provider.model_key != key:
        _let_go(before)
        _read_weights(provider)
    return loaded


def _read_weights(provider: ModelProvider) -> None:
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
        loading(_load),
        SERVER.wrap("load", _load_lazily, "lazy"),
        UTILS.wrap("load_tokenizer", _load_tokenizer),
    ),
)
