"""Reads the status of a running server."""

import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from fixserve.errors import FixserveError

_TIMEOUT_SECONDS = 10
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def base_url(address: str) -> str:
    """Return a server's URL from `host:port`, that URL, or the base URL that its clients use."""
    url = address if "://" in address else f"http://{address}"
    url = url.rstrip("/").removesuffix("/fixserve/status").removesuffix("/v1")
    try:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it needs a host, and only http and https are supported")
    except ValueError as error:
        raise FixserveError(f"Cannot reach {url}: {error}. Check the address and port.") from None
    return url


def is_loopback(url: str) -> bool:
    return urllib.parse.urlsplit(url).hostname in _LOOPBACK


def fetch_status(address: str, api_key: str | None = None) -> dict[str, Any]:
    needed = {"servers", "prompt_tokens", "requests"}
    return fetch(address, "/fixserve/status", api_key, needed)


def fetch(address: str, route: str, api_key: str | None, needed: set[str]) -> dict[str, Any]:
    """Return the JSON object at a route. Raise FixserveError unless it has the `needed` fields."""
    url = base_url(address)
    try:
        request = urllib.request.Request(url + route)
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        proxies = urllib.request.ProxyHandler({} if is_loopback(url) else None)
        with urllib.request.build_opener(proxies).open(request, timeout=_TIMEOUT_SECONDS) as reply:
            data = reply.read()
    except urllib.error.HTTPError as error:
        denied = error.code in (401, 403)
        remedy = "Pass its key with --api-key." if denied else "Start it under fixserve."
        raise FixserveError(f"{url} answers {error.code} for {route}. {remedy}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise FixserveError(f"Cannot reach {url}: {cause}. Check the address and port.") from None
    try:
        answer = json.loads(data)
    except ValueError:
        answer = None
    if not isinstance(answer, dict) or not needed <= answer.keys():
        raise FixserveError(f"{url} did not answer as fixserve does. Start it under fixserve.")
    return answer
