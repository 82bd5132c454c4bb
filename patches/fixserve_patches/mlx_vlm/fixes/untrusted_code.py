"""The server runs no code from a folder that only a request has named.

Several of its processors trust a folder's code whatever they are told.
"""

import os
import re
from typing import Any

from fixserve import Fix
from fixserve.serving.pipeline import current_exchange
from fixserve_patches.features.mlx import untrusted_code
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_vlm.adapter.server import getting_model, noting_errors
from fixserve_patches.mlx_vlm.adapter.upstream import UTILS

ID = "mlx-vlm.untrusted-code"

# The server keeps its command line in variables.
_NAMES_A_MODEL = re.compile(r"(MLX_VLM_)?(PRELOAD|DRAFT)_(\w+_)?MODEL")
# A program that only imports the server, and loads models itself, is spared.
_requests_load_models = False


def _get_model(wrapped: Wrapped[object], _: None, /, *args: object, **kwargs: object) -> object:
    global _requests_load_models
    _requests_load_models = True
    with noting_errors(current_exchange()):
        return wrapped(*args, **kwargs)


def _check(folder: object) -> None:
    if _requests_load_models and os.environ.get("MLX_TRUST_REMOTE_CODE", "").lower() != "true":
        named = [value for name, value in os.environ.items() if _NAMES_A_MODEL.fullmatch(name)]
        with noting_errors(current_exchange()):
            untrusted_code.refuse_unless_named(ID, folder, named)


def _get_model_class(
    wrapped: Wrapped[object], _: None, /, config: Any, *args: object, **kwargs: object
) -> object:
    folder = args[0] if args else kwargs.get("model_path")
    if folder is not None and config.get("model_file"):
        _check(folder)
    return wrapped(config, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom=untrusted_code.SYMPTOM,
    remedy=untrusted_code.REMEDY,
    serving=True,
    wraps=(
        getting_model(_get_model),
        UTILS.wrap("get_model_and_args", _get_model_class, "config"),
        untrusted_code.on_transformers_code(_check),
    ),
)
