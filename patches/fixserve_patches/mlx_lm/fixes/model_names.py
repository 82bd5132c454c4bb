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
def _use_one_name(
    owner: types.ResponseGenerator, /, generation_args: types.GenerationArguments
) -> None:
    """Rename the model before the queue, since a batch takes only requests that name it alike."""
    wanted = generation_args.model
    flags = owner.model_provider.cli_args
    own_name = flags.model or server.name_in(owner.model_provider)
    is_alias = current_settings().names_own_model(wanted.model)
    if not own_name or not (is_alias or is_same_model(wanted.model, own_name)):
        return
    # Only as "default_model" does the server apply --adapter-path, and then no other adapter.
    if flags.model and not wanted.adapter and (is_alias or not flags.adapter_path):
        wanted.model = DEFAULT_MODEL
    else:
        wanted.model = own_name
