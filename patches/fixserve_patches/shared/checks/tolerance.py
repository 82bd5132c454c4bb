"""Keeps the shared checks from refusing what one particular server serves rightly."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from fixserve import Request, RequestError, ServerFacts
from fixserve.serving.pipeline import RequestHook
from fixserve_patches.shared.checks.penalties import WINDOW_OF

_NUMBER_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "top_n_sigma",
    "seed",
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "top_logprobs",
    "repeat_penalty",
    *WINDOW_OF.keys(),
    *WINDOW_OF.values(),
)
_BOOLEAN_WORDS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off"), False),
}


def as_pydantic_reads(request: Request, facts: ServerFacts) -> dict[str, Any]:
    """Convert values as servers on FastAPI do, which take "0.7" for a number and 1 for true."""
    body = dict(request.body)
    numbers = list(_NUMBER_FIELDS)
    booleans = ["stream"]
    if request.is_chat:
        booleans.append("logprobs")
    else:
        numbers.append("logprobs")
    for name in numbers:
        value = body.get(name)
        if isinstance(value, (str, bool)):
            with suppress(ValueError):
                body[name] = float(value)
                body[name] = int(value)  # this fails for "0.7", which then stays a float
    for name in booleans:
        value = body.get(name)
        if isinstance(value, (str, int)):
            body[name] = _BOOLEAN_WORDS.get(str(value).lower(), value)
    return body


def tolerant(
    *checks: RequestHook, unread: Collection[str] = (), its_own: Collection[str] = ()
) -> RequestHook:
    """Combine checks into one hook that refuses none of the named fields.

    A bad value is dropped if the unpatched server leaves that field `unread`. It is passed on as
    it came if the server has `its_own` rules for that field.
    """

    def hook(request: Request, facts: ServerFacts) -> Mapping[str, Any]:
        to_check = dict(request.body)
        unchecked: dict[str, Any] = {}
        while True:
            try:
                return {**_run_checks(checks, request.with_body(to_check), facts), **unchecked}
            except RequestError as error:
                name = re.split(r"[.\[]", error.param or "")[0]
                if name not in to_check or not (name in unread or name in its_own):
                    raise
                value = to_check.pop(name)
                if name in its_own:
                    unchecked[name] = value

    return hook


def _run_checks(
    checks: Sequence[RequestHook], request: Request, facts: ServerFacts
) -> Mapping[str, Any]:
    for check in checks:
        changed = check(request, facts)
        if changed is not None:
            request = request.with_body(changed)
    return request.body
