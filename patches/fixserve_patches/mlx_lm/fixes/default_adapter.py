"""The model that the server started with has its adapter, by whatever name it is asked for."""

from fixserve import Fix
from fixserve_patches.features.mlx.model_names import is_same_model
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter.server import loading
from fixserve_patches.mlx_lm.adapter.types import ModelProvider
from fixserve_patches.mlx_lm.adapter.upstream import issue

ID = "mlx-lm.default-adapter"

_DEFAULT = "default_model"


def _load(
    wrapped: Wrapped[object],
    provider: ModelProvider,
    /,
    model_path: str,
    adapter_path: str | None = None,
    draft_model_path: str | None = None,
) -> object:
    own, own_adapter = provider.cli_args.model, provider.cli_args.adapter_path
    has_adapter = adapter_path is not None or own_adapter is not None
    if has_adapter and own and (model_path == _DEFAULT or is_same_model(model_path, own)):
        # From 0.32, "default_model" drops the request's adapter. One name spares a reload, too.
        model_path, adapter_path = own, adapter_path or own_adapter
    return wrapped(model_path, adapter_path, draft_model_path)


FIX = Fix(
    id=ID,
    symptom="Under the name that /v1/models lists, the base model answers without --adapter-path.",
    remedy=(
        "Applies the adapter under every name of the model: default_model, any path to it, and "
        "its repository. A request's own `adapters` come first."
    ),
    links=(issue(1745),),
    wraps=(loading(_load),),
)
