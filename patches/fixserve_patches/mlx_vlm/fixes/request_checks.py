"""Ordinary parameters are refused or ignored, and bad ones end the server or a batch.

Accepts the spellings that clients use, such as repeat_penalty, null and -1. Anything else that
would crash or be misread gets 400 with the parameter and its range.
"""

from typing import Any, NamedTuple

from fixserve import Changes, ModuleFix, RequestError, refusal
from fixserve.serving.pipeline import Request, ServerFacts, current_exchange
from fixserve_patches.gateway.choices import check_one_choice
from fixserve_patches.mlx.processors import additive_penalties
from fixserve_patches.mlx_vlm.adapter import generation, types, upstream
from fixserve_patches.mlx_vlm.adapter.server import submitting
from fixserve_patches.shared.checks import REQUEST_CHECKS
from fixserve_patches.shared.checks.fields import Fields, is_number
from fixserve_patches.shared.checks.penalties import WINDOW_OF, default_penalty_window
from fixserve_patches.shared.checks.sampling import check_sampling
from fixserve_patches.shared.checks.tolerance import as_pydantic_reads, tolerant

FIX = ModuleFix(__name__, serving=True)

_UNREAD = ("repeat_penalty", "repeat_last_n", "xtc_probability", "xtc_threshold")
_ITS_OWN = ("seed", "tools", "chat_template_kwargs", "stream_options", "top_logprobs")


class _Range(NamedTuple):
    """The values with which a sampler is on, and the usual one that turns it `off`."""

    low: float
    high: float
    off: int


# The server takes a value outside these ranges for "off".
_RANGES = {
    "top_p": _Range(0, 1, off=1),
    "typical_p": _Range(1e-30, 1, off=1),
    "top_n_sigma": _Range(0, 1e30, off=0),
    "top_k": _Range(0, 1e30, off=0),
}


def turn_off_samplers(request: Request, facts: ServerFacts) -> dict[str, Any]:
    """Replace the values that the server takes for "off" with ones that the checks accept."""
    body = dict(request.body)
    for name, (low, high, off) in _RANGES.items():
        if is_number(body.get(name)) and not low <= body[name] <= high:
            body[name] = off
    for penalty, window in WINDOW_OF.items():
        if is_number(body.get(window)) and body[window] < -1 and not body.get(penalty):
            del body[window]
    return body


def check_own_fields(request: Request, facts: ServerFacts) -> dict[str, Any]:
    """Check the fields that this server reads otherwise than the others do."""
    fields = Fields(request.body)
    check_one_choice(fields.body)
    if not fields.get("messages"):
        fields.refuse("messages", "a list of at least one message")
    if "max_completion_tokens" in fields.body:
        fields.body["max_tokens"] = fields.body.pop("max_completion_tokens")
    typical = fields.number("typical_p", 0, 1)
    if typical is not None:
        fields.body["typical_p"] = max(typical, 1e-4)  # less can leave no token at all
    _check_response_format(fields)
    return fields.body


def _check_response_format(fields: Fields) -> None:
    wanted = fields.typed("response_format", dict, "an object") or {}
    if wanted.get("type") not in (None, "text", "object", "json_object", "json_schema"):
        fields.refuse("response_format", 'of type "text", "json_object" or "json_schema"')
    described = wanted.get("json_schema") or wanted
    schema = described.get("schema") if isinstance(described, dict) else None
    if wanted.get("type") == "json_schema" and not isinstance(schema, (dict, str)):
        fields.refuse("response_format", "an object whose json_schema holds a schema")


def _fitted(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return `logit_bias` and `top_k`, checked against the model's vocabulary.

    Any request may name another model, so a request hook cannot know that vocabulary.
    """
    config = getattr(model.config, "text_config", None) or model.config
    facts = ServerFacts(vocabulary_size=getattr(config, "vocab_size", None))
    biases = {str(token): bias for token, bias in (settings.get("logit_bias") or {}).items()}
    body = {"logit_bias": biases, "top_k": settings.get("top_k") or 0}
    try:
        checked = check_sampling(Request("", body), facts)
    except RequestError as error:
        raise refusal(FIX.id, str(error.param), str(error)) from None
    by_id = {int(token): bias for token, bias in checked["logit_bias"].items()}
    return {"logit_bias": by_id or None, "top_k": checked["top_k"]}


@FIX.before(submitting)
def _fit_to_model(server: types.ResponseGenerator, /, args: object = None) -> None:
    if args is not None:
        server.wait_until_ready()
        vars(args).update(_fitted(server.model, vars(args)))
        _check_top_logprobs(server.top_logprobs_k, "a server with --top-logprobs-k {wanted}")


def _check_top_logprobs(most: int, needed: str) -> None:
    """Refuse more of them than the server computes. It would give fewer in silence."""
    exchange = current_exchange()
    body = exchange.request.body if exchange else {}
    wanted = body.get("top_logprobs")
    if body.get("logprobs") and type(wanted) is int and wanted > most:
        message = f"top_logprobs of {wanted} needs {needed.format(wanted=wanted)}."
        raise refusal(FIX.id, "top_logprobs", message)


@FIX.before(generation.generating, versions=upstream.ONE_STAGE)
def _fit_to_model_without_batch(model: object, **options: object) -> Changes:
    """Also add the penalties' windows and two of the penalties, which these releases drop."""
    exchange = current_exchange()
    if exchange is None:
        return None
    _check_top_logprobs(0, "a newer release of mlx-vlm")
    body = exchange.request.body
    changes = _fitted(model, options)
    if "repetition_context_size" in body:
        changes["repetition_context_size"] = body["repetition_context_size"]
    changes["logits_processors"] = additive_penalties(body) or None
    return changes


_checks = tolerant(*REQUEST_CHECKS, check_own_fields, unread=_UNREAD, its_own=_ITS_OWN)
FIX.request_hooks.extend((as_pydantic_reads, turn_off_samplers, _checks, default_penalty_window))
