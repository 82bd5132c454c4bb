"""Ordinary spellings work, and what would crash or be misread gets 400."""

from typing import Any

from fixserve import ApiError, Fix, Request, ServerFacts, record
from fixserve.events import refusal
from fixserve_patches.features.checks import REQUEST_CHECKS
from fixserve_patches.features.checks.content import check_tool_calls
from fixserve_patches.features.checks.fields import Fields
from fixserve_patches.features.checks.tolerance import tolerant
from fixserve_patches.features.choices import warn_of_one_choice
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter.http import facts_of
from fixserve_patches.mlx_lm.adapter.server import Job, not_tokenized, tokenized
from fixserve_patches.mlx_lm.adapter.upstream import HANDLER

ID = "mlx-lm.request-checks"

_UPSTREAM_TOP_LOGPROBS = 10
# mlx-lm reads none of these, so any other value would get the reply to a different question.
_ONLY_VALUE = {"echo": False, "suffix": ""}
# Apps send these as a hint beside their instructions, and would break if they were refused.
_HINTS = {"response_format": {"type": "text"}, "tool_choice": "auto"}


def check_mlx_lm(request: Request, facts: ServerFacts) -> dict[str, Any]:
    fields = Fields(request.body)
    fields.integer("num_draft_tokens", 0)
    fields.typed("adapters", str, "the path of an adapter")
    if request.body.get("draft_model") is not None:  # here null means "no draft model"
        fields.typed("draft_model", str, "a model name")
    roles = fields.typed("role_mapping", dict, "an object of strings") or {}
    if not all(isinstance(prefix, str) for prefix in roles.values()):
        fields.refuse("role_mapping", "an object of strings")
    if request.is_chat:
        if not fields.get("messages"):
            fields.refuse("messages", "a list of at least one message")
        return fields.body
    for name, only in _ONLY_VALUE.items():
        if fields.get(name) not in (None, only):
            fields.refuse(name, "left out on this server")
    return fields.body


def _validate(wrapped: Wrapped[object], handler: Any, /) -> None:
    warn_of_one_choice(ID, handler.body)
    for name, default in _HINTS.items():
        if handler.body.get(name) not in (None, default):
            record(ID, "warned", f"mlx-lm does not enforce {name}", once=True)
    # Upstream stops short of OpenAI's limit, though it can serve any number.
    wanted = handler.top_logprobs
    handler.top_logprobs = min(wanted, _UPSTREAM_TOP_LOGPROBS)
    wrapped()
    handler.top_logprobs = wanted


def _param(job: Job) -> str:
    return "messages" if job.request.request_type == "chat" else "prompt"


def _explain(job: Job, error: Exception) -> None:
    if not isinstance(error, ApiError):
        message = f"The model cannot read these {_param(job)}: {error}"
        raise refusal(ID, _param(job), message) from None


def _check_tokens(job: Job) -> None:
    param, size = _param(job), facts_of(job.provider).vocabulary_size
    if not job.prompt:
        raise refusal(ID, param, f"{param} must hold at least one token, and is empty.")
    if size is not None and (largest := max(job.prompt)) >= size:
        message = f"{param} holds token {largest}, but the model knows only 0 to {size - 1}."
        raise refusal(ID, param, message)


FIX = Fix(
    id=ID,
    symptom="Ordinary parameters are refused or ignored, and bad ones end the server.",
    remedy=(
        "Accepts the spellings that clients use, such as repeat_penalty, null and -1. Anything "
        "else that would crash or be misread gets 400 with the parameter and its range."
    ),
    request_hooks=(
        tolerant(
            *REQUEST_CHECKS,
            check_tool_calls,
            check_mlx_lm,
            unread=("repeat_penalty", "repeat_last_n", "stream_options"),
            its_own=("tools", "role_mapping"),  # only the template reads them
        ),
    ),
    wraps=(
        HANDLER.wrap("validate_model_parameters", _validate),
        not_tokenized(_explain),
        tokenized(_check_tokens),
    ),
)
