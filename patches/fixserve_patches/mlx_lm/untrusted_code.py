"""The server runs no code from a folder that only a request has named."""

import threading
from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.upstream import SERVER, Wrapped
from fixserve_patches.mlx_shared import untrusted_code

ID = "mlx-lm.untrusted-code"


class _Loading(threading.local):
    """`flags` are set only while the server loads a model, so that other programs are spared."""

    flags: Any = None


_loading = _Loading()


def _load(wrapped: Wrapped, provider: Any, /, *args: Any, **kwargs: Any) -> Any:
    _loading.flags = provider.cli_args
    try:
        return wrapped(*args, **kwargs)
    finally:
        _loading.flags = None


def _check(folder: object) -> None:
    if (flags := _loading.flags) is not None and not flags.trust_remote_code:
        named = [name for name in (flags.model, flags.draft_model) if name]
        untrusted_code.refuse_unless_named(ID, folder, named)


def _load_config(wrapped: Wrapped, _: None, /, model_path: Any) -> Any:
    config = wrapped(model_path)
    if config.get("model_file") is not None:
        _check(model_path)
    return config


FIX = Fix(
    id=ID,
    symptom=untrusted_code.SYMPTOM,
    remedy=untrusted_code.REMEDY,
    affects="<0.32",
    wraps=(
        Wrap(f"{SERVER}:ModelProvider.load", _load),
        Wrap("mlx_lm.utils:load_config", _load_config, parameters=("model_path",)),
        untrusted_code.on_transformers_code(_check),
    ),
)
