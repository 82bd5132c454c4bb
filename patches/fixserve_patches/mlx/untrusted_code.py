"""No code runs from a model's folder that only a request has named."""

from collections.abc import Callable

from fixserve import ApiError, Namespace, Wrap, record
from fixserve_patches.mlx.model_names import is_same_model


def refuse_unless_named(fix_id: str, folder: object, named: list[str]) -> None:
    """Raise a 403 unless the command line has `named` the model in this folder."""
    if not any(is_same_model(str(folder), name) for name in named):
        record(fix_id, "refused", "a model with code of its own")
        message = (
            "This model comes with code, which is not run for a request. Start the server with "
            "this --model, or with --trust-remote-code."
        )
        raise ApiError(message, status=403, param="model", code="untrusted_model_code")


def on_transformers_code(check: Callable[[object], None]) -> Wrap:
    """Return a wrap that runs `check(folder)` before transformers imports a folder's own code."""

    def before_import(class_reference: object, pretrained_model_name_or_path: object) -> None:
        check(pretrained_model_name_or_path)

    loader = Namespace("transformers.dynamic_module_utils")
    return loader.wrap("get_class_from_dynamic_module", before_import)
