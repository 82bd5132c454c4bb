"""Guards every route but /health with the key of the `api_key` setting."""

import secrets
from collections.abc import Iterable

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.client import CORS
from fixserve.gateway.launcher import Launcher
from fixserve.gateway.request import CREDENTIALS
from fixserve.journal.snapshot import PAGES, shown_at

_OPEN_ROUTE = "/health"
_ANY_ORIGIN = ("Access-Control-Allow-Origin", "*")


def wrong_key(status: int = 401) -> ApiError:
    """Return the error for a request whose key is missing or wrong."""
    return ApiError("Send the server's API key.", status=status, code="invalid_api_key")


def has_one_of(request: web.BaseRequest, keys: Iterable[str]) -> bool:
    """Return whether a request has one of the keys, in OpenAI's header or in Anthropic's."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = [
        token if scheme.lower() == "bearer" else scheme,
        request.headers.get("X-Api-Key", ""),
    ]
    return any(
        secrets.compare_digest(_bytes(each), _bytes(key)) for key in keys for each in offered
    )


def _bytes(text: str) -> bytes:
    return text.strip().encode(errors="surrogateescape")


class KeyGuard:
    """Checks `key` before anything else sees a request. Without a key, it lets all pass."""

    def __init__(self, key: str | None, backend: Launcher) -> None:
        self._key = key
        self._backend = backend

    def own_answer(self, request: web.BaseRequest, route: str) -> web.Response | None:
        """Return the answer to what a browser asks before it can send a key, or else None."""
        if self._key is None:
            return None
        headers = request.headers
        if request.method == "OPTIONS" and "Access-Control-Request-Method" in headers:
            # The request itself needs the key, and the server still judges its origin.
            allowed = {
                "Access-Control-Allow-Methods": headers["Access-Control-Request-Method"],
                "Access-Control-Allow-Headers": headers.get("Access-Control-Request-Headers", ""),
            }
            return web.Response(status=204, headers=[_ANY_ORIGIN, *allowed.items()])
        if request.method == "GET" and route in PAGES and not has_one_of(request, [self._key]):
            page, kind = shown_at(route, {})  # it has no data, and asks for the key
            return web.Response(status=401, body=page, headers={"Content-Type": kind})
        return None

    def admitted(self, request: web.BaseRequest, route: str) -> web.BaseRequest:
        """Return the request as the server is to see it, or raise ApiError for a wrong key."""
        if self._key is None:
            return request
        if has_one_of(request, [self._key]):
            return self._with_the_servers_key(request)
        only_reads = request.method in ("GET", "HEAD") and not request.body_exists
        if route == _OPEN_ROUTE and only_reads:
            return request
        request[CORS] = [_ANY_ORIGIN]  # so that a page can tell why it was refused
        raise wrong_key()

    def _with_the_servers_key(self, request: web.BaseRequest) -> web.BaseRequest:
        """Keep this key from the server, which might log it, and send any that it has itself."""
        if self._backend.keys() is None:  # it may have been given the same key
            return request
        headers = [pair for pair in request.headers.items() if pair[0].lower() not in CREDENTIALS]
        headers += self._backend.key_headers()
        try:
            return request.clone(headers=headers)
        except UnicodeError:
            raise ApiError("A header is not UTF-8. Leave it out.", status=400) from None
