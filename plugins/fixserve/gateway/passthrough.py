"""Hands a request to the child and its reply to the client, as they come."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.child_client import BROKEN, ChildClient, Payload, end_to_end, target_of
from fixserve.gateway.request_gate import MAX_BODY_BYTES
from fixserve.gateway.steps import AttemptInterruptedError
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body
from fixserve.protocol.sse import json_object

# The others may have had an effect, such as running one of the server's built-in tools.
_SAFE_TO_REPEAT = ("GET", "HEAD", "OPTIONS")
_TRIES = 3
# Under this key, an aiohttp request holds the status that the child has given it.
CHILDS_STATUS = "child's status"


async def pass_through(
    child: ChildClient, request: web.BaseRequest, headers: Headers, data: Payload
) -> web.StreamResponse:
    # A health check must not wait for a restart. It gets 503.
    is_health_check = request.path.removeprefix(child.backend.prefix) in child.backend.health_routes
    tries = _TRIES if request.method in _SAFE_TO_REPEAT and not is_health_check else 1
    while True:
        response = web.StreamResponse()
        try:
            async with child.open(request.method, target_of(request), headers, data) as answer:
                request[CHILDS_STATUS] = answer.status
                response.set_status(answer.status, answer.reason)
                response.headers.extend(end_to_end(answer.headers))
                if not await _copy(answer, request, response):
                    _cut_off(request)
            return response
        except (AttemptInterruptedError, ApiError) as why:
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
    child: ChildClient,
    request: web.BaseRequest,
    headers: Headers,
    edit: Callable[[Headers, Body], Awaitable[Body]],
) -> web.StreamResponse:
    """Pass a GET on, and its reply through `edit` if that is a JSON object."""
    plain = [pair for pair in headers if pair[0].lower() != "accept-encoding"]
    try:
        async with child.open("GET", target_of(request), plain) as answer:
            data = await answer.read()
    except AttemptInterruptedError:
        return await pass_through(child, request, headers, b"")
    if answer.status == 200 and (reply := json_object(data)):
        data = json.dumps(await edit(headers, reply)).encode()
    own = end_to_end(answer.headers, "content-length")
    return web.Response(status=answer.status, headers=own, body=data)


async def _copy(
    answer: aiohttp.ClientResponse, request: web.BaseRequest, response: web.StreamResponse
) -> bool:
    """Copy a reply to the client, and return False if the client has left."""
    try:
        await response.prepare(request)
    except ConnectionError:
        return False
    while piece := await answer.content.readany():
        try:
            await response.write(piece)
        except ConnectionError:
            return False
    return True


def _cut_off(request: web.BaseRequest) -> None:
    """Drop the connection, so that half a reply does not look like a whole one."""
    if request.transport is not None:
        request.transport.close()


async def pass_websocket(child: ChildClient, request: web.BaseRequest) -> web.StreamResponse:
    handshake = (f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol"))
    offered = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
    process = await child.supervisor.ready()
    process.note_work(0)
    try:
        far = await child.session_for(process).ws_connect(
            child.url(process, target_of(request)),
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
    """Copy one side's messages to the other, and then close that in the same way."""
    code = aiohttp.WSCloseCode.INTERNAL_ERROR  # unless the source closes properly
    reason = ""
    try:
        message = await source.receive()
        while isinstance(message.data, str | bytes):
            send = target.send_str if isinstance(message.data, str) else target.send_bytes
            await send(message.data)
            message = await source.receive()
        if message.type is aiohttp.WSMsgType.CLOSE:
            code = message.data or aiohttp.WSCloseCode.OK
            reason = message.extra
    finally:
        await target.close(code=code, message=reason.encode())
