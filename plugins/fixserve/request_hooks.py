"""Request hooks: pure functions that repair or refuse a request before the server reads it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fixserve.errors import ApiError
from fixserve.events import record


@dataclass(frozen=True)
class Request:
    path: str
    body: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ServerFacts:
    """What a hook may know of the server. None stands for unknown, or not set."""

    vocabulary_size: int | None = None
    context_size: int | None = None
    penalty_window: int | None = None


# Returns the body to use, or None to keep it. Raises RequestError to refuse the request.
RequestHook = Callable[[Request, ServerFacts], Mapping[str, Any] | None]

_ABSENT = object()


def run_hooks(
    hooks: Iterable[tuple[str, RequestHook]],
    request: Request,
    facts: ServerFacts,
    *,
    record_repairs: bool = True,
) -> Request:
    """Pass a request through each (fix id, hook) in turn, and record what they did."""
    for fix_id, hook in hooks:
        try:
            body = hook(request, facts)
        except ApiError as error:
            record(fix_id, "refused", f"bad {error.param or 'request'}")
            raise
        except Exception as error:
            cause = f"The request hook of {fix_id} raised {type(error).__name__}"
            record(fix_id, "refused", cause)
            remedy = f"Report it, or start the server with --disable {fix_id}."
            raise ApiError(f"{cause}. {remedy}", code="hook_failed") from error
        if body is None:
            continue
        if record_repairs and (changed := _changed_keys(request.body, body)):
            record(fix_id, "repaired", f"rewrote {changed}")
        request = Request(request.path, body)
    return request


def _changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    keys = before.keys() | after.keys()
    pairs = ((key, before.get(key, _ABSENT), after.get(key, _ABSENT)) for key in keys)
    return sorted(key for key, old, new in pairs if old is not new and old != new)
