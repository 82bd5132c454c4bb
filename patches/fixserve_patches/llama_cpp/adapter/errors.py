"""Turns what the server raises into errors in OpenAI's shape."""

import re

from fixserve import ApiError, RequestError
from fixserve.events import log_failure

_TOO_LONG = re.compile(r"Requested tokens \((\d+)\) exceed context window of (\d+)")
_WHERE_IN_BODY = 2


def as_api_error(error: BaseException) -> ApiError:
    while inner := getattr(error, "exceptions", None):  # a task group's
        error = inner[0]
    if isinstance(error, ApiError):
        return error
    if type(error).__name__ == "RequestValidationError":
        first = error.errors()[0]  # type: ignore[attr-defined]
        param = str(first["loc"][1]) if len(first["loc"]) >= _WHERE_IN_BODY else None
        return RequestError(param, f"{param or 'The body'} is not valid: {first['msg']}.")
    if found := _TOO_LONG.search(str(error)):
        message = f"The prompt has {found[1]} tokens and the context holds {found[2]}. Shorten it."
        return RequestError("messages", message, code="context_length_exceeded")
    if isinstance(error, UnicodeEncodeError):
        return RequestError(None, "The request holds half of a UTF-16 surrogate pair. Remove it.")
    if type(error).__module__.startswith("jinja2"):
        return RequestError("messages", f"The model cannot read these messages: {error}")
    log_failure("generating", error)
    message = f"The request failed ({type(error).__name__}: {error}). The server log shows where."
    return ApiError(message, code="generation_failed")
