"""Reads the status of a running server."""

import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from fixserve.errors import FixserveError

DEFAULT_URL = "http://127.0.0.1:8080"
_TIMEOUT_SECONDS = 10
_NO_SERVER = (
    "\nIf no server runs, start one with `fixserve mlx-lm --model MODEL` or "
    "`fixserve llama-server -m MODEL.gguf`.\n"
    "`fixserve launch AGENT MODEL` starts a server and an agent together."
)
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
    needed = {"servers", "prompt_tokens", "requests", "saved"}
    return fetch(address, "/fixserve/status", api_key, needed)


def is_ready(url: str) -> bool:
    """Return False while a server does not answer, or says that it is starting."""
    try:
        with _opener_for(url).open(f"{url}/health", timeout=_TIMEOUT_SECONDS):
            return True
    except urllib.error.HTTPError as error:
        return error.code != 503  # not every server has that route, and some want a key for it
    except (OSError, http.client.HTTPException):
        return False


def _opener_for(url: str) -> urllib.request.OpenerDirector:
    proxies = urllib.request.ProxyHandler({} if is_loopback(url) else None)
    return urllib.request.build_opener(proxies)


def fetch(address: str, route: str, api_key: str | None, needed: set[str]) -> dict[str, Any]:
    """Return the JSON object at a route. Raise FixserveError unless it has the `needed` fields."""
    url = base_url(address)
    try:
        request = urllib.request.Request(url + route)
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        with _opener_for(url).open(request, timeout=_TIMEOUT_SECONDS) as reply:
            data = reply.read()
    except urllib.error.HTTPError as error:
        denied = error.code in (401, 403)
        remedy = "Pass its key with --api-key." if denied else "Start it under fixserve."
        raise FixserveError(f"{url} answers {error.code} for {route}. {remedy}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        remedy = _NO_SERVER if isinstance(cause, ConnectionRefusedError) else ""
        message = f"Cannot reach {url}: {cause}. Check the address and port.{remedy}"
        raise FixserveError(message) from None
    try:
        answer = json.loads(data)
    except ValueError:
        answer = None
    if not isinstance(answer, dict) or not needed <= answer.keys():
        raise FixserveError(f"{url} did not answer as this fixserve does. Start it under fixserve.")
    return answer
