"""A mistyped model name unloads the model that everyone is using.

Opens the new model without reading its weights, and lets go of the old one only when that has
worked. Otherwise the request gets 404 and nothing changes.
"""

import gc

from fixserve import ApiError, Changes, ModuleFix, Proceed, Scoped
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx_lm.adapter import server, types, upstream

FIX = ModuleFix(__name__)

# The provider's attributes from before a load, for as long as they can be put back.
_old_attributes = Scoped[dict[str, object]]()


@FIX.before(upstream.SERVER.function("load", "* lazy"))
def _load_lazily() -> Changes:
    return {"lazy": True} if _old_attributes.get() else None


@FIX.after(upstream.UTILS.function("load_tokenizer"))
def _free_old_model_on_ranks(result: object, /) -> None:
    """Free the old model of several ranks, which cannot load lazily and read the weights next."""
    old_attributes = _old_attributes.get()
    if old_attributes and old_attributes["is_distributed"]:
        _free_old_model(old_attributes)


def _free_old_model(old_attributes: dict[str, object]) -> None:
    old_attributes.clear()
    gc.collect()
    mx.clear_cache()


@FIX.around(server.loading)
def _load(proceed: Proceed[object], provider: types.ModelProvider, /) -> object:
    """Build the new model without its weights first, so that two are never in memory."""
    if provider.model is None:
        return proceed()
    old_key = provider.model_key
    old_attributes = dict(vars(provider))
    with _old_attributes.set(old_attributes):
        try:
            loaded = proceed()
        except Exception as error:
            vars(provider).update(old_attributes)
            old_attributes.clear()  # the error's traceback holds it
            FIX.record("refused", f"a model that raised {type(error).__name__} as it was opened")
            if isinstance(error, ApiError):
                raise error from None
            raise _not_loaded(error) from None
    if provider.model_key != old_key:
        _free_old_model(old_attributes)
        _read_weights(provider)
    return loaded


def _read_weights(provider: types.ModelProvider) -> None:
    try:
        mx.eval([model.parameters() for model in server.models_in(provider)])
    except Exception as error:
        provider.model_key = None
        provider.model = None
        provider.draft_model = None
        FIX.record("refused", f"reading a model's weights raised {type(error).__name__}")
        raise _not_loaded(error) from None


def _not_loaded(error: Exception) -> ApiError:
    message = (
        f"The model could not be loaded ({type(error).__name__}: {error}). "
        'Check its name, or send "default_model" for the one that the server started with.'
    )
    return ApiError(message, status=404, param="model", code="model_not_found")
