"""Ordinary parameters are refused or ignored, and bad ones end the server.

Accepts the spellings that clients use, such as repeat_penalty, null and -1. Anything else that
would crash or be misread gets 400 with the parameter and its range.
"""

from typing import Any

from fixserve import ApiError, ModuleFix, Proceed, refusal, temporarily
from fixserve.serving.pipeline import Request, ServerFacts
from fixserve_patches.gateway.choices import check_one_choice
from fixserve_patches.mlx_lm.adapter import http, server, upstream
from fixserve_patches.shared.checks import REQUEST_CHECKS
from fixserve_patches.shared.checks.content import check_tool_calls
from fixserve_patches.shared.checks.fields import Fields
from fixserve_patches.shared.checks.tolerance import tolerant

FIX = ModuleFix(__name__)

# The bare server does not read these, so a bad value is only dropped.
_UNREAD = ("repeat_penalty", "repeat_last_n", "stream_options")
# Only the template reads these, so it is the judge of them.
_READ_BY_TEMPLATE = ("tools", "role_mapping")
_UPSTREAM_TOP_LOGPROBS = 10
# mlx-lm reads none of these, so any other value would get the reply to a different question.
_ONLY_VALUE = {"echo": False, "suffix": ""}


def check_mlx_lm(request: Request, facts: ServerFacts) -> dict[str, Any]:
    """Check the fields that only mlx-lm has, or that it reads in its own way."""
    fields = Fields(request.body)
    check_one_choice(fields.body)
    _check_response_format(fields, is_chat=request.is_chat)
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


def _check_response_format(fields: Fields, *, is_chat: bool) -> None:
    """Refuse a format that nothing would enforce, since the reply would be free text."""
    wanted = fields.get("response_format")
    kind = wanted.get("type") if isinstance(wanted, dict) else None
    if kind in (None, "text"):
        return
    if not is_chat:
        fields.refuse("response_format", 'of type "text" in a completion (a chat enforces JSON)')
    if kind not in ("json_object", "json_schema"):
        fields.refuse("response_format", 'of type "text", "json_object" or "json_schema"')


@FIX.around(upstream.HANDLER.function("validate_model_parameters"))
def _allow_more_top_logprobs(proceed: Proceed[object], handler: Any, /) -> None:
    # Upstream stops short of OpenAI's limit, though it can serve any number.
    with temporarily(handler, "top_logprobs", min(handler.top_logprobs, _UPSTREAM_TOP_LOGPROBS)):
        proceed()


def _prompt_parameter(job: server.Job) -> str:
    """Return the name of the request's field that the prompt was made from."""
    return "messages" if job.request.request_type == "chat" else "prompt"


@FIX.at(server.not_tokenized)
def _refuse_unreadable_prompt(job: server.Job, error: Exception) -> None:
    if not isinstance(error, ApiError):
        param = _prompt_parameter(job)
        raise refusal(FIX.id, param, f"The model cannot read these {param}: {error}") from None


@FIX.at(server.tokenized)
def _check_tokens(job: server.Job) -> None:
    param = _prompt_parameter(job)
    if not job.prompt:
        raise refusal(FIX.id, param, f"{param} must hold at least one token, and is empty.")
    size = http.facts_of(job.provider).vocabulary_size
    largest = max(job.prompt)
    if size is not None and largest >= size:
        message = f"{param} holds token {largest}, but the model knows only 0 to {size - 1}."
        raise refusal(FIX.id, param, message)


_CHECKS = (*REQUEST_CHECKS, check_tool_calls, check_mlx_lm)
FIX.request_hooks.append(tolerant(*_CHECKS, unread=_UNREAD, its_own=_READ_BY_TEMPLATE))
