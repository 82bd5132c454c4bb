"""What the servers that are built on FastAPI need from a middleware."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fixserve import ApiError, activation, metrics

Receive = Callable[[], Awaitable[dict[str, Any]]]

REPORTS = (("GET", "/fixserve/status"), ("GET", "/fixserve/metrics"))


async def read_body(receive: Receive) -> bytes:
    chunks = [await receive()]
    while chunks[-1].get("more_body"):
        chunks.append(await receive())
    return b"".join(chunk.get("body", b"") for chunk in chunks)


def _forgot_the_type(headers: Mapping[bytes, bytes]) -> bool:
    """As `curl -d` does. A web page must not pass as that: it could send it to any origin."""
    kind = headers.get(b"content-type", b"")
    return b"origin" not in headers and kind in (b"", b"application/x-www-form-urlencoded")


def with_body(
    scope: dict[str, Any], receive: Receive, body: Mapping[str, Any]
) -> tuple[dict[str, Any], Receive]:
    """The request as if it had come with this body."""
    data = json.dumps(dict(body)).encode()
    replaced = {b"content-length": b"%d" % len(data)}
    if _forgot_the_type(dict(reversed(scope["headers"]))):
        replaced[b"content-type"] = b"application/json"
    headers = [header for header in scope["headers"] if header[0] not in replaced]
    waiting = [{"type": "http.request", "body": data, "more_body": False}]

    async def replay() -> dict[str, Any]:
        return waiting.pop() if waiting else await receive()

    return scope | {"headers": [*headers, *replaced.items()]}, replay


async def send_whole(send: Any, status: int, text: str, kind: str = "application/json") -> None:
    body = text.encode()
    headers = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def send_report(send: Any, path: str, *, admitted: bool) -> None:
    if not admitted:
        error = ApiError("Send the server's API key.", status=401, code="invalid_api_key")
        await send_whole(send, 401, json.dumps(error.body()))
    elif path == "/fixserve/status":
        await send_whole(send, 200, json.dumps(activation.status()))
    else:
        await send_whole(send, 200, metrics.render(activation.status()), metrics.CONTENT_TYPE)
