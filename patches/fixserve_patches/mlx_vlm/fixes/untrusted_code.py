"""A request that names a folder or a repository has the Python code in it run.

Answers 403, unless the command line names that model or has --trust-remote-code.
"""

import os
import re

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve_patches.mlx import untrusted_code
from fixserve_patches.mlx_vlm.adapter import server, upstream

FIX = ModuleFix(__name__, serving=True)

# The server keeps its command line in variables.
_NAMES_A_MODEL = re.compile(r"(MLX_VLM_)?(PRELOAD|DRAFT)_(\w+_)?MODEL")
# A program that only imports the server, and loads models itself, is spared.
_requests_load_models = False


@FIX.around(server.getting_model)
def _get_model(proceed: Proceed[object], /) -> object:
    global _requests_load_models
    _requests_load_models = True
    with server.noting_errors(current_exchange()):
        return proceed()


def _check(folder: object) -> None:
    """Several of the server's processors trust a folder's code whatever they are told."""
    if _requests_load_models and os.environ.get("MLX_TRUST_REMOTE_CODE", "").lower() != "true":
        named = [value for name, value in os.environ.items() if _NAMES_A_MODEL.fullmatch(name)]
        with server.noting_errors(current_exchange()):
            untrusted_code.refuse_unless_named(FIX.id, folder, named)


@FIX.before(upstream.UTILS.function("get_model_and_args", "config"))
def _get_model_class(config: dict[str, object], model_path: object = None) -> None:
    if model_path is not None and config.get("model_file"):
        _check(model_path)


FIX.wraps.append(untrusted_code.on_transformers_code(_check))
