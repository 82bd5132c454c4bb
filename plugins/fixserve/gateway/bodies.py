"""Works on a body without holding up other clients, however large it is.

Python's parser keeps the interpreter until it is done, so a large body goes to a process of its
own. Only its small fields come back parsed. The others stay bytes.
"""

import asyncio
import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from fixserve.errors import ApiError, RequestError
from fixserve.gateway import outline
from fixserve.gateway.json_bodies import JsonBody
from fixserve.gateway.outline import GUARDED_FIELDS, LARGE_BYTES, MANY_VALUES
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.paths import without

_PIECE_BYTES = 2**18
_LONGEST_MATCH = 64
_NICENESS = 10
_HISTORY = {"messages", "input"}
# These are the small fields of a body, and the text of the others.
Parsed = tuple[JsonBody, Sequence[bytes]]
T = TypeVar("T")

# These threads are its own, so that large jobs cannot use up those that small ones need.
_threads = ThreadPoolExecutor(4, thread_name_prefix="fixserve-large")


class BodyParser:
    """Parses the bodies of requests, at most two large ones at a time."""

    def __init__(self) -> None:
        self._processes = asyncio.Semaphore(2)

    async def parse(self, pieces: list[bytes]) -> Parsed:
        """Parse a body. This empties `pieces`, so that a large body is held only once."""
        if sum(map(len, pieces)) <= LARGE_BYTES:
            data = b"".join(pieces)
            if len(data) <= MANY_VALUES or data.count(b",") <= MANY_VALUES:
                pieces.clear()
                return JsonBody(data), ()
        async with self._processes:
            return await _outline(pieces)


async def _outline(pieces: list[bytes]) -> Parsed:
    pipe = asyncio.subprocess.PIPE
    command = (sys.executable, "-I", "-S", outline.__file__)
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, limit=2 * LARGE_BYTES
    )
    assert process.stdin is not None
    assert process.stdout is not None
    try:
        with suppress(OSError):  # if it has ended, its status says so below
            os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)
        pieces.reverse()
        with suppress(OSError, RuntimeError):
            while pieces:
                process.stdin.write(pieces.pop())
                await process.stdin.drain()
            process.stdin.close()
        line = (await process.stdout.readline()).strip()
        bulk = []
        while piece := await process.stdout.read(_PIECE_BYTES):
            bulk.append(piece)
        if await process.wait():
            message = "There is too little memory to read this body. Send less, or try again."
            raise ApiError(message, status=503, code="server_unavailable")
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if line.startswith(b"["):
        message, code = json.loads(line)
        raise RequestError(None, message, code=code)
    return JsonBody(line), bulk


def mentions(request: GatewayRequest, pattern: re.Pattern[bytes]) -> bool:
    """Return whether a short pattern occurs in a request's JSON, its large fields included."""
    if request.is_upload:
        return False
    before = b""
    for piece in (request.data, *request.bulk):
        if pattern.search(piece) or pattern.search(before + piece[:_LONGEST_MATCH]):
            return True
        before = (before + piece[-_LONGEST_MATCH:])[-_LONGEST_MATCH:]
    return False


async def whole_body(request: GatewayRequest) -> Mapping[str, Any]:
    """Return a request's body with its large fields, for a step that cannot do without them."""
    if request.is_upload or not request.bulk:
        return request.body
    large = request.large_fields or await off_loop(True, _parse_bulk, request.bulk)
    return {**large, **request.body}


async def with_whole_body(request: GatewayRequest, body: Mapping[str, Any]) -> GatewayRequest:
    """Return the request with a changed form of what `whole_body` gave. Large fields stay so."""
    if not request.bulk:
        return request.with_body(body)
    # The guards must go on seeing their fields, also those that a step has added.
    small = (request.body.keys() - _HISTORY) | GUARDED_FIELDS
    large = {
        name: value
        for name, value in body.items()
        if name not in small and isinstance(value, (list, str))
    }
    bulk = await off_loop(True, _encode_bulk, large) if large else ()
    return replace(request, body=without(body, *large), bulk=bulk, large_fields=large)


def _parse_bulk(bulk: Sequence[bytes]) -> dict[str, Any]:
    # A hook in Python lets the event loop run while a thread parses.
    fields: dict[str, Any] = json.loads(b"".join([b"{", *bulk]), object_hook=lambda entry: entry)
    return fields


def _encode_bulk(fields: Mapping[str, Any]) -> list[bytes]:
    data = "".join(json.JSONEncoder().iterencode(fields)).encode()
    return [data[start : start + _PIECE_BYTES] for start in range(1, len(data), _PIECE_BYTES)]


async def off_loop(is_large: bool, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function, in a thread if its job is large. It must let go of the interpreter often."""
    if not is_large:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)
