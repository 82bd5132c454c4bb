"""Hands a request to the child and its reply to the client, as they come."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.call import Headers, InterruptedCallError
from fixserve.gateway.child_client import BROKEN, ChildClient, Payload, end_to_end, target_of
from fixserve.gateway.request_gate import MAX_BODY_BYTES
from fixserve.protocol.paths import Body
from fixserve.protocol.sse import json_object

# The others may have had an effect, such as running one of the server's built-in tools.
_SAFE_TO_REPEAT = ("GET", "HEAD", "OPTIONS")
_TRIES = 3


async def pass_through(
    link: ChildClient, request: web.BaseRequest, headers: Headers, data: Payload
) -> web.StreamResponse:
    # A health check must not wait for a restart. It gets 503.
    is_health_check = request.path.removeprefix(link.backend.prefix) in link.backend.health_routes
    tries = _TRIES if request.method in _SAFE_TO_REPEAT and not is_health_check else 1
    while True:
        response = web.StreamResponse()
        try:
            async with link.open(request.method, target_of(request), headers, data) as answer:
                response.set_status(answer.status, answer.reason)
                response.headers.extend(end_to_end(answer.headers))
                if not await _copy(answer, request, response):
                    _cut_off(request)
            return response
        except (InterruptedCallError, ApiError) as why:
            tries -= 1
            if response.prepared:
                _cut_off(request)
                return response
            if isinstance(why, ApiError):
                raise
            if not tries:
                message = f"No reply came, because {why}. Send the request again."
                raise ApiError(message, status=503, code="server_unavailable") from None


async def pass_edited(
    link: ChildClient,
    request: web.BaseRequest,
    headers: Headers,
    edit: Callable[[Headers, Body], Awaitable[Body]],
) -> web.StreamResponse:
    """A GET whose reply goes through `edit`, if it is a JSON object."""
    plain = [pair for pair in headers if pair[0].lower() != "accept-encoding"]
    try:
        async with link.open("GET", target_of(request), plain) as answer:
            data = await answer.read()
    except InterruptedCallError:
        return await pass_through(link, request, headers, b"")
    if answer.status == 200 and (reply := json_object(data)):
        data = json.dumps(await edit(headers, reply)).encode()
    own = end_to_end(answer.headers, "content-length")
    return web.Response(status=answer.status, headers=own, body=data)


async def _copy(
    answer: aiohttp.ClientResponse, request: web.BaseRequest, response: web.StreamResponse
) -> bool:
    """False if the client left."""
    while (chunk := await answer.content.readany() if response.prepared else None) != b"":
        try:
            await (response.write(chunk) if chunk else response.prepare(request))
        except ConnectionError:
            return False
    return True


def _cut_off(request: web.BaseRequest) -> None:
    """So that half a reply does not look like a whole one."""
    if request.transport is not None:
        request.transport.close()


async def pass_websocket(link: ChildClient, request: web.BaseRequest) -> web.StreamResponse:
    handshake = (f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol"))
    offered = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
    (child := await link.supervisor.ready()).note_work(0)
    try:
        far = await link.session_for(child).ws_connect(
            link.url(child, target_of(request)),
            headers=end_to_end(request.headers, *handshake),
            protocols=offered,
            max_msg_size=MAX_BODY_BYTES,
        )
    except BROKEN as error:
        status = max(getattr(error, "status", 502), 400)
        raise ApiError("The server refused the WebSocket.", status=status) from None
    chosen = [far.protocol] if far.protocol else []
    near = web.WebSocketResponse(protocols=chosen, max_msg_size=MAX_BODY_BYTES)
    async with far:
        await near.prepare(request)
        await asyncio.gather(_pump(near, far), _pump(far, near), return_exceptions=True)
    return near


async def _pump(source: Any, target: Any) -> None:
    code, reason = aiohttp.WSCloseCode.INTERNAL_ERROR, ""  # unless the source closes properly
    try:
        while isinstance(data := (message := await source.receive()).data, str | bytes):
            await (target.send_str if isinstance(data, str) else target.send_bytes)(data)
        if message.type is aiohttp.WSMsgType.CLOSE:
            code, reason = data or aiohttp.WSCloseCode.OK, message.extra
    finally:
        await target.close(code=code, message=reason.encode())
