"""Ordinary spellings work, and what would crash or be misread gets 400."""

from typing import Any

from fixserve import ApiError, Fix, Request, ServerFacts, Wrap, record
from fixserve.events import refusal
from fixserve_patches.checks import REQUEST_CHECKS
from fixserve_patches.checks.content import check_tool_calls
from fixserve_patches.checks.fields import Fields
from fixserve_patches.checks.tolerance import tolerant
from fixserve_patches.choices import warn_of_one_choice
from fixserve_patches.mlx_lm.facts import facts_of
from fixserve_patches.mlx_lm.upstream import HANDLER, RESPONDER, Wrapped, prompt_of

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
    if request.path.endswith("/chat/completions"):
        if not fields.get("messages"):
            fields.refuse("messages", "a list of at least one message")
        return fields.body
    for name, only in _ONLY_VALUE.items():
        if fields.get(name) not in (None, only):
            fields.refuse(name, "left out on this server")
    return fields.body


def _validate(wrapped: Wrapped, handler: Any, /) -> None:
    warn_of_one_choice(ID, handler.body)
    for name, default in _HINTS.items():
        if handler.body.get(name) not in (None, default):
            record(ID, "warned", f"mlx-lm does not enforce {name}", once=True)
    # Upstream stops short of OpenAI's limit, though it can serve any number.
    wanted = handler.top_logprobs
    handler.top_logprobs = min(wanted, _UPSTREAM_TOP_LOGPROBS)
    wrapped()
    handler.top_logprobs = wanted


def _tokenize(
    wrapped: Wrapped, responder: Any, /, tokenizer: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Check what only the tokenizer can tell."""
    param = "messages" if request.request_type == "chat" else "prompt"
    try:
        tokenized = wrapped(tokenizer, request, *args, **kwargs)
    except ApiError:
        raise
    except Exception as error:
        raise refusal(ID, param, f"The model cannot read these {param}: {error}") from None
    tokens = prompt_of(tokenized)
    if not tokens:
        raise refusal(ID, param, f"{param} must hold at least one token, and is empty.")
    size = facts_of(responder.model_provider).vocabulary_size
    if size is not None and max(tokens) >= size:
        message = f"{param} holds token {max(tokens)}, but the model knows only 0 to {size - 1}."
        raise refusal(ID, param, message)
    return tokenized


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
        Wrap(f"{HANDLER}.validate_model_parameters", _validate),
        Wrap(f"{RESPONDER}._tokenize", _tokenize, parameters=("tokenizer", "request")),
    ),
)
