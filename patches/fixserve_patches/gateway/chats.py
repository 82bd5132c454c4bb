"""Helps the layers that edit a chat's prompt."""

from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.paths import Body

_CHAT_ROUTES = ("/chat/completions", "/chat/completions/input_tokens", "/apply-template")


def has_a_chat(request: GatewayRequest) -> bool:
    """Return whether a request has a chat rendered, to answer it or only to count or show it."""
    return request.route.endswith(_CHAT_ROUTES) and not request.is_upload


def parsed_chat(request: GatewayRequest) -> Body:
    """Return a request's body. A very large one has its history only if the edge has parsed it."""
    return {**request.large_fields, **request.body} if request.large_fields else request.body
