"""A mistyped model name unloads the model that everyone is using.

Opens the new model without reading its weights, and lets go of the old one only when that has
worked. Otherwise the request gets 404 and nothing changes.
"""

import gc

from fixserve import ApiError, Changes, ModuleFix, Proceed, Scoped
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx_lm.adapter import server, types, upstream

FIX = ModuleFix(__name__)

# What the provider held, for as long as that can be put back.
_before = Scoped[dict[str, object]]()


@FIX.before(upstream.SERVER.function("load", "* lazy"))
def _load_lazily() -> Changes:
    return {"lazy": True} if _before.get() else None


@FIX.after(upstream.UTILS.function("load_tokenizer"))
def _load_tokenizer(result: object, /) -> None:
    """Several ranks cannot load lazily, but this is their last step before the weights."""
    if (before := _before.get()) and before["is_distributed"]:
        _let_go(before)


def _let_go(before: dict[str, object]) -> None:
    before.clear()
    gc.collect()
    mx.clear_cache()


@FIX.around(server.loading)
def _load(proceed: Proceed[object], provider: types.ModelProvider, /) -> object:
    """Build the new model without its weights first, so that two are never in memory."""
    if provider.model is None:
        return proceed()
    key = provider.model_key
    with _before.set(dict(vars(provider))) as before:
        try:
            loaded = proceed()
        except Exception as error:
            vars(provider).update(before)
            before.clear()  # the error's traceback holds it
            FIX.record("refused", f"a model that raised {type(error).__name__} as it was opened")
            raise error if isinstance(error, ApiError) else _not_loaded(error) from None
    if provider.model_key != key:
        _let_go(before)
        _read_weights(provider)
    return loaded


def _read_weights(provider: types.ModelProvider) -> None:
    try:
        models = (provider.model, provider.draft_model)
        mx.eval([model.parameters() for model in models if model is not None])
    except Exception as error:
        provider.model_key = provider.model = provider.draft_model = None
        FIX.record("refused", f"reading a model's weights raised {type(error).__name__}")
        raise _not_loaded(error) from None


def _not_loaded(error: Exception) -> ApiError:
    message = (
        f"The model could not be loaded ({type(error).__name__}: {error}). "
        'Check its name, or send "default_model" for the one that the server started with.'
    )
    return ApiError(message, status=404, param="model", code="model_not_found")
