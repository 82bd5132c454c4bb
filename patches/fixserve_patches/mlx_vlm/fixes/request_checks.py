"""Ordinary spellings work, and what would crash or be misread gets 400."""

from typing import Any

from fixserve import Fix, Request, RequestError, ServerFacts
from fixserve.events import refusal
from fixserve.serving.pipeline import current_exchange
from fixserve_patches.features.checks import REQUEST_CHECKS, default_penalty_window
from fixserve_patches.features.checks.fields import Fields, is_number
from fixserve_patches.features.checks.sampling import check_sampling
from fixserve_patches.features.checks.tolerance import as_pydantic_reads, tolerant
from fixserve_patches.features.choices import warn_of_one_choice
from fixserve_patches.features.mlx.processors import additive_penalties
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_vlm.adapter.generation import generating
from fixserve_patches.mlx_vlm.adapter.server import submitting
from fixserve_patches.mlx_vlm.adapter.types import ResponseGenerator
from fixserve_patches.mlx_vlm.adapter.upstream import ONE_STAGE

ID = "mlx-vlm.request-checks"

# The server takes a value outside these ranges for "off".
_OFF = {"top_p": (0, 1, 1), "typical_p": (1e-30, 1, 1), "top_n_sigma": (0, 1e30, 0)}
_OFF |= {"top_k": (0, 1e30, 0)}


def turn_off_samplers(request: Request, facts: ServerFacts) -> dict[str, Any]:
    body = dict(request.body)
    for name, (low, high, off) in _OFF.items():
        if is_number(body.get(name)) and not low <= body[name] <= high:
            body[name] = off
    return body


def check_own_fields(request: Request, facts: ServerFacts) -> dict[str, Any]:
    fields = Fields(request.body)
    warn_of_one_choice(ID, fields.body)
    if not fields.get("messages"):
        fields.refuse("messages", "a list of at least one message")
    if "max_completion_tokens" in fields.body:
        fields.body["max_tokens"] = fields.body.pop("max_completion_tokens")
    if (typical := fields.number("typical_p", 0, 1)) is not None:
        fields.body["typical_p"] = max(typical, 1e-4)  # less can leave no token at all
    _check_response_format(fields)
    return fields.body


def _check_response_format(fields: Fields) -> None:
    wanted = fields.typed("response_format", dict, "an object") or {}
    if wanted.get("type") not in (None, "text", "object", "json_object", "json_schema"):
        fields.refuse("response_format", 'of type "text", "json_object" or "json_schema"')
    described = wanted.get("json_schema") or wanted
    if wanted.get("type") == "json_schema" and not (
        isinstance(described, dict) and isinstance(described.get("schema"), (dict, str))
    ):
        fields.refuse("response_format", "an object whose json_schema holds a schema")


def _fitted(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Any request may name another model, so its vocabulary is known only here."""
    config = getattr(model.config, "text_config", None) or model.config
    facts = ServerFacts(vocabulary_size=getattr(config, "vocab_size", None))
    biases = {str(token): bias for token, bias in (settings.get("logit_bias") or {}).items()}
    body = {"logit_bias": biases, "top_k": settings.get("top_k") or 0}
    try:
        checked = check_sampling(Request("", body), facts)
    except RequestError as error:
        raise refusal(ID, str(error.param), str(error)) from None
    by_id = {int(token): bias for token, bias in checked["logit_bias"].items()}
    return {"logit_bias": by_id or None, "top_k": checked["top_k"]}


def _submit(
    wrapped: Wrapped[object], server: ResponseGenerator, /, *args: object, **kwargs: object
) -> object:
    settings = kwargs.get("args") or next((a for a in args if hasattr(a, "logit_bias")), None)
    if settings is not None:
        server.wait_until_ready()
        vars(settings).update(_fitted(server.model, vars(settings)))
    return wrapped(*args, **kwargs)


def _generate_step(
    wrapped: Wrapped[object],
    _: None,
    /,
    input_ids: object,
    model: object,
    *args: object,
    **kw: object,
) -> object:
    """These releases pass on neither the penalties' windows nor two of the penalties."""
    if (exchange := current_exchange()) is not None:
        kw |= _fitted(model, kw)
        if "repetition_context_size" in exchange.request.body:
            kw["repetition_context_size"] = exchange.request.body["repetition_context_size"]
        kw["logits_processors"] = additive_penalties(exchange.request.body) or None
    return wrapped(input_ids, model, *args, **kw)


FIX = Fix(
    id=ID,
    symptom="Ordinary parameters are refused or ignored, and bad ones end the server or a batch.",
    remedy=(
        "Accepts the spellings that clients use, such as repeat_penalty, null and -1. Anything "
        "else that would crash or be misread gets 400 with the parameter and its range."
    ),
    serving=True,
    request_hooks=(
        as_pydantic_reads,
        turn_off_samplers,
        tolerant(
            *REQUEST_CHECKS,
            check_own_fields,
            unread=("repeat_penalty", "repeat_last_n", "xtc_probability", "xtc_threshold"),
            its_own=("seed", "tools", "chat_template_kwargs", "stream_options", "top_logprobs"),
        ),
        default_penalty_window,
    ),
    wraps=(submitting(_submit), generating(_generate_step, ONE_STAGE)),
)
