"""Keeps the shared checks from refusing what one particular server serves rightly."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from fixserve import Request, RequestError, ServerFacts
from fixserve.serving.pipeline import RequestHook
from fixserve_patches.shared.checks.penalties import WINDOW_OF

_NUMBERS = ["temperature", "top_p", "top_k", "min_p", "typical_p", "top_n_sigma", "seed"]
_NUMBERS += ["max_tokens", "max_completion_tokens", "min_tokens", "top_logprobs", "repeat_penalty"]
_NUMBERS += [*WINDOW_OF, *WINDOW_OF.values()]
_SWITCHES = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_SWITCHES |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)


def as_pydantic_reads(request: Request, facts: ServerFacts) -> dict[str, Any]:
    """Servers on FastAPI take "0.7" for a number, and 1 for true."""
    body = dict(request.body)
    numbers, switches = list(_NUMBERS), ["stream"]
    (switches if request.is_chat else numbers).append("logprobs")
    for name in numbers:
        if isinstance(value := body.get(name), (str, bool)):
            with suppress(ValueError):
                body[name] = float(value)
                body[name] = int(value)
    for name in switches:
        if isinstance(value := body.get(name), (str, int)):
            body[name] = _SWITCHES.get(str(value).lower(), value)
    return body


def tolerant(
    *checks: RequestHook, unread: Collection[str] = (), its_own: Collection[str] = ()
) -> RequestHook:
    """The checks as one hook, which refuses none of the named fields.

    A bad value is dropped if the bare server leaves that field `unread`. It goes on as it came if
    the server has `its_own` way with it.
    """

    def hook(request: Request, facts: ServerFacts) -> Mapping[str, Any]:
        given, set_aside = dict(request.body), dict[str, Any]()
        while True:
            try:
                body: Mapping[str, Any] = given
                for check in checks:
                    changed = check(request.with_body(body), facts)
                    body = body if changed is None else changed
                return {**body, **set_aside}
            except RequestError as error:
                name = re.split(r"[.\[]", error.param or "")[0]
                if name not in given or not (name in unread or name in its_own):
                    raise
                value = given.pop(name)
                set_aside |= {name: value} if name in its_own else {}

    return hook
