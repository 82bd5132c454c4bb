"""The server runs no code from a folder that only a request has named."""

from fixserve import Fix
from fixserve_patches.features.mlx import untrusted_code
from fixserve_patches.features.upstream import Scoped, Wrapped
from fixserve_patches.mlx_lm.adapter.server import loading
from fixserve_patches.mlx_lm.adapter.types import Flags, ModelProvider
from fixserve_patches.mlx_lm.adapter.upstream import UTILS

ID = "mlx-lm.untrusted-code"

# Set only while the server loads a model, so that other programs are spared.
_flags = Scoped[Flags]()


def _load(
    wrapped: Wrapped[object], provider: ModelProvider, /, *args: object, **kw: object
) -> object:
    with _flags.set(provider.cli_args):
        return wrapped(*args, **kw)


def _check(folder: object) -> None:
    if (flags := _flags.get()) is not None and not flags.trust_remote_code:
        named = [name for name in (flags.model, flags.draft_model) if name]
        untrusted_code.refuse_unless_named(ID, folder, named)


def _load_config(wrapped: Wrapped[dict[str, object]], _: None, /, model_path: object) -> object:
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
        loading(_load),
        UTILS.wrap("load_config", _load_config, "model_path"),
        untrusted_code.on_transformers_code(_check),
    ),
)
