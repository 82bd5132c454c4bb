"""No code runs from a model's folder that only a request has named."""

from collections.abc import Callable

from fixserve import ApiError, Namespace, Wrap, record
from fixserve_patches.mlx.model_names import is_same_model


def refuse_unless_named(fix_id: str, folder: object, named: list[str]) -> None:
    if not any(is_same_model(str(folder), name) for name in named):
        record(fix_id, "refused", "a model with code of its own")
        message = (
            "This model comes with code, which is not run for a request. Start the server with "
            "this --model, or with --trust-remote-code."
        )
        raise ApiError(message, status=403, param="model", code="untrusted_model_code")


def on_transformers_code(check: Callable[[object], None]) -> Wrap:
    """`check(folder)` runs before a tokenizer's or a processor's own code is imported."""
    return Namespace("transformers.dynamic_module_utils").wrap(
        "get_class_from_dynamic_module",
        lambda class_reference, pretrained_model_name_or_path: check(pretrained_model_name_or_path),
    )
