"""Under the name that /v1/models lists, the base model answers without --adapter-path.

Applies the adapter under every name of the model: default_model, any path to it, and its
repository. A request's own `adapters` come first.
"""

from fixserve import Changes, ModuleFix
from fixserve_patches.mlx.model_names import is_same_model
from fixserve_patches.mlx_lm.adapter import server, upstream
from fixserve_patches.mlx_lm.adapter.types import ModelProvider

FIX = ModuleFix(__name__, links=(upstream.issue(1745),))


@FIX.before(server.loading)
def _load(provider: ModelProvider, /, model_path: str, adapter_path: str | None = None) -> Changes:
    own, own_adapter = provider.cli_args.model, provider.cli_args.adapter_path
    has_adapter = adapter_path is not None or own_adapter is not None
    if has_adapter and own and (model_path == "default_model" or is_same_model(model_path, own)):
        # From 0.32, "default_model" drops the request's adapter. One name spares a reload, too.
        return {"model_path": own, "adapter_path": adapter_path or own_adapter}
    return None
