"""Words why a request has failed.

An error's own message may quote the prompt, so only its code and its field's name are taken.
"""

import re
from dataclasses import dataclass

from fixserve.errors import ApiError, ContextFullError

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.\[\]]{0,63}")
_SEE_THE_LOG = "The server's log has the details."
_SEND_AGAIN = "Send it again."
_BY_CODE = {
    "invalid_json": "The body is not a valid JSON object.",
    "invalid_body": "The body does not match its Content-Encoding or its length.",
    "invalid_length": "The request has no valid Content-Length.",
    "body_too_slow": f"The body came too slowly. {_SEND_AGAIN}",
    "body_too_large": "The body is too large. Send fewer or smaller images.",
    "invalid_api_key": "The API key is missing or wrong.",
    "host_not_allowed": "The server refuses this Host or origin. See its --cors-origins.",
    "not_found": "The server has no such route or model. A client's base URL ends in /v1, once.",
    "method_not_allowed": "This route does not take that method.",
    "model_not_found": "The server has no such model. /v1/models lists the names that it takes.",
    "untrusted_model_code": "The model needs code of its own. See --trust-remote-code.",
    "item_not_found": "The item that it refers to is no longer stored. Send the whole history.",
    "previous_response_not_found": "The earlier response is no longer stored. Send the history.",
    "context_length_exceeded": "The prompt is too long. Shorten it, or raise the context.",
    "invalid_grammar": "Its schema or grammar cannot be used. Send a simpler one.",
    "invalid_image": "An image does not load. Send a whole PNG or JPEG.",
    "image_not_supported": "The model cannot read images. Use a vision model.",
    "unsupported_media": "The model cannot read this kind of media.",
    "not_supported": "The server was not started with the flag that this needs.",
    "schema_violation": f"The reply did not fit its schema. {_SEND_AGAIN}",
    "incomplete_tool_call": "A tool call broke off. Allow more tokens, or ask for a shorter call.",
    "queue_full": "The server holds too many requests. Try again shortly.",
    "server_busy": "There was no memory for it. Try again shortly.",
    "out_of_memory": "The server ran out of memory. Use a shorter prompt or a smaller model.",
    "generation_failed": f"The model failed on it. {_SEE_THE_LOG}",
    "invalid_model_output": f"The model gave invalid output. {_SEE_THE_LOG}",
    "reply_interrupted": f"The server went down during the reply. {_SEND_AGAIN}",
    "request_kills_server": f"It brought the server down twice. Change it. {_SEE_THE_LOG}",
    "server_unavailable": f"The server was starting, stopping or down. {_SEND_AGAIN}",
    "bad_gateway": f"The server dropped the connection. {_SEE_THE_LOG}",
    "setting_lost": "A setting was lost in a restart. Send the request that made it again.",
    "hook_failed": f"A fix failed on it. {_SEE_THE_LOG}",
    "gateway_failed": "The gateway failed on it. Its log says where; report that.",
}
_CODES_BY_STATUS = {
    401: "invalid_api_key",
    404: "not_found",
    405: "method_not_allowed",
    413: "body_too_large",
    429: "queue_full",
    501: "not_supported",
    503: "server_unavailable",
}


@dataclass(frozen=True)
class Failure:
    """The code of a request's error, and a reason that holds none of the request's text."""

    code: str
    reason: str


def failure_of(error: ApiError) -> Failure:
    """Return what the status says of an error."""
    code = _name_in(error.code) or _CODES_BY_STATUS.get(error.status)
    if isinstance(error, ContextFullError):
        sizes = f"The prompt has {error.prompt_tokens:,} tokens, and {error.context_size:,} fit."
        return Failure("context_length_exceeded", f"{sizes} Shorten it, or raise the context.")
    if code in _BY_CODE:
        return Failure(code, _BY_CODE[code])
    if error.status >= 500:
        return Failure(code or "server_error", f"The server failed on it. {_SEE_THE_LOG}")
    field = _name_in(error.param)
    what = f"Its field {field}" if field else "The request"
    return Failure(code or "invalid_request", f"{what} was refused. The client was told why.")


def _name_in(value: object) -> str | None:
    return value if isinstance(value, str) and _NAME.fullmatch(value) else None
