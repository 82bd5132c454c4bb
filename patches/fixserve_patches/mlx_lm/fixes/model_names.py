"""Another name of the model, such as the one in /v1/models, loads a copy with an empty cache.

Takes default_model, every path to the model, its repository and each --alias for one model.
"""

from fixserve import ModuleFix
from fixserve.host.activation import current_settings
from fixserve.host.settings import DEFAULT_MODEL
from fixserve_patches.mlx.model_names import is_same_model
from fixserve_patches.mlx_lm.adapter import server, types

FIX = ModuleFix(__name__, wraps=[server.with_job])


@FIX.before(server.submitting)
def _submit(owner: types.ResponseGenerator, /, generation_args: types.GenerationArguments) -> None:
    """Before the queue, since a batch takes only requests that name its model alike."""
    wanted, provider = generation_args.model, owner.model_provider
    flags, is_alias = provider.cli_args, current_settings().names_own_model(wanted.model)
    own = flags.model or server.name_in(provider)
    if own and (is_alias or is_same_model(wanted.model, own)):
        # Only under this name does the server apply --adapter-path, and then no other adapter.
        is_default = flags.model and not wanted.adapter and (is_alias or not flags.adapter_path)
        wanted.model = DEFAULT_MODEL if is_default else own
