"""Tells which API key a request carries, without keeping that key."""

import hmac
import secrets

from fixserve.gateway.backend import Headers

_SALT = secrets.token_bytes(32)


def owner_of(headers: Headers) -> bytes:
    """Returns a salted digest of the request's key, which is the same in either header.

    As on llama-server, `Authorization` counts if both are there.
    """
    key = _first(headers, "authorization") or _first(headers, "x-api-key")
    scheme, _, rest = key.partition(" ")
    if scheme.lower() == "bearer":
        key = rest
    return hmac.digest(_SALT, key.encode(errors="surrogateescape"), "sha256")


def _first(headers: Headers, wanted: str) -> str:
    return next((value for name, value in headers if name.lower() == wanted), "")
