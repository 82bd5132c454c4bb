"""No code runs from a model's folder that only a request has named."""

from collections.abc import Callable

from fixserve import ApiError, Wrap, record
from fixserve_patches.features.mlx.model_names import is_same_model
from fixserve_patches.features.upstream import Wrapped

SYMPTOM = "A request that names a folder or a repository has the Python code in it run."
REMEDY = "Answers 403, unless the command line names that model or has --trust-remote-code."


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

    def wrapper(wrapped: Wrapped[object], _: None, /, *args: object, **kwargs: object) -> object:
        check(args[1] if len(args) > 1 else kwargs["pretrained_model_name_or_path"])
        return wrapped(*args, **kwargs)

    target = "transformers.dynamic_module_utils:get_class_from_dynamic_module"
    return Wrap(target, wrapper, parameters=("class_reference", "pretrained_model_name_or_path"))
