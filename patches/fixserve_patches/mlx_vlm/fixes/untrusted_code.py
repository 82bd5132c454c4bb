"""A request that names a folder or a repository has the Python code in it run.

Answers 403, unless the command line names that model or has --trust-remote-code.
"""

import os
import re

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve_patches.mlx import untrusted_code
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.mlx_vlm.state import PROCESS

FIX = ModuleFix(__name__, serving=True)

# The server keeps its command line in variables.
_NAMES_A_MODEL = re.compile(r"(MLX_VLM_)?(PRELOAD|DRAFT)_(\w+_)?MODEL")


@FIX.around(server.getting_model)
def _start_guarding(proceed: Proceed[object], /) -> object:
    """Note that requests can load models. A program that only imports the server is spared."""
    PROCESS.server_loads_models = True
    with server.noting_errors(current_exchange()):
        return proceed()


def _check(folder: object) -> None:
    """Refuse a folder's code. Several of the server's processors run it whatever they are told."""
    trusts_all = os.environ.get("MLX_TRUST_REMOTE_CODE", "").lower() == "true"
    if trusts_all or not PROCESS.server_loads_models:
        return
    named = [value for name, value in os.environ.items() if _NAMES_A_MODEL.fullmatch(name)]
    with server.noting_errors(current_exchange()):
        untrusted_code.refuse_unless_named(FIX.id, folder, named)


@FIX.before(upstream.UTILS.function("get_model_and_args", "config"))
def _check_model_file(config: dict[str, object], model_path: object = None) -> None:
    if model_path is not None and config.get("model_file"):
        _check(model_path)


FIX.wraps.append(untrusted_code.on_transformers_code(_check))
