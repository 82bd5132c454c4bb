"""Under the name that /v1/models lists, the base model answers without --adapter-path.

Applies the adapter under every name of the model: default_model, any path to it, and its
repository. A request's own `adapters` come first.
"""

from fixserve import Changes, ModuleFix
from fixserve.host.settings import DEFAULT_MODEL
from fixserve_patches.mlx.model_names import is_same_model
from fixserve_patches.mlx_lm.adapter import server, upstream
from fixserve_patches.mlx_lm.adapter.types import ModelProvider

FIX = ModuleFix(__name__, links=(upstream.issue(1745),))


@FIX.before(server.loading)
def _choose_adapter(
    provider: ModelProvider, /, model_path: str, adapter_path: str | None = None
) -> Changes:
    own_model = provider.cli_args.model
    own_adapter = provider.cli_args.adapter_path
    if not own_model or (adapter_path is None and own_adapter is None):
        return None
    if model_path == DEFAULT_MODEL or is_same_model(model_path, own_model):
        # From 0.32, "default_model" drops the request's adapter. One name spares a reload, too.
        return {"model_path": own_model, "adapter_path": adapter_path or own_adapter}
    return None
