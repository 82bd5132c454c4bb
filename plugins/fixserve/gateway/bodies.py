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
from fixserve.gateway.call import Call
from fixserve.gateway.outline import LARGE_BYTES, MANY_VALUES
from fixserve.protocol.body import parse_body

_PIECE_BYTES = 2**18
_LONGEST_MATCH = 64
_NICENESS = 10
_HISTORY = ("messages", "input")
# The `data`, `body` and `bulk` of a `Call`.
Parsed = tuple[bytes, dict[str, Any], Sequence[bytes]]
T = TypeVar("T")

# Its own threads, so that large jobs cannot use up those that small ones need.
_threads = ThreadPoolExecutor(4, thread_name_prefix="fixserve-large")


class BodyParser:
    def __init__(self) -> None:
        self._processes = asyncio.Semaphore(2)

    async def parse(self, chunks: list[bytes]) -> Parsed:
        """Empties `chunks`, so that a large body is held only once."""
        if sum(map(len, chunks)) <= LARGE_BYTES:
            data = b"".join(chunks)
            if len(data) <= MANY_VALUES or data.count(b",") <= MANY_VALUES:
                chunks.clear()
                return data, parse_body(data), ()
        async with self._processes:
            return await _outline(chunks)


async def _outline(chunks: list[bytes]) -> Parsed:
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
        chunks.reverse()
        with suppress(OSError, RuntimeError):
            while chunks:
                process.stdin.write(chunks.pop())
                await process.stdin.drain()
            process.stdin.close()
        line, bulk = (await process.stdout.readline()).strip(), []
        while piece := await process.stdout.read(_PIECE_BYTES):
            bulk.append(piece)
        if await process.wait():
            message = "There is too little memory to read this body. Send less, or try again."
            raise ApiError(message, status=503, code="server_unavailable")
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if isinstance(small := json.loads(line), list):
        raise RequestError(None, small[0], code=small[1])
    return line, small, bulk


def mentions(call: Call, pattern: re.Pattern[bytes]) -> bool:
    """Whether a short pattern occurs in the JSON of a request, its large fields included."""
    if not call.data:  # an upload
        return False
    before = b""
    for piece in (call.data, *call.bulk):
        if pattern.search(piece) or pattern.search(before + piece[:_LONGEST_MATCH]):
            return True
        before = (before + piece[-_LONGEST_MATCH:])[-_LONGEST_MATCH:]
    return False


async def whole_body(call: Call) -> Mapping[str, Any]:
    """With the large fields, for a layer that cannot do without them."""
    if not (call.bulk and call.data):
        return call.body
    return {**(call.large_fields or await off_loop(True, _parse_bulk, call.bulk)), **call.body}


async def with_whole_body(call: Call, body: Mapping[str, Any]) -> Call:
    """As `Call.with_body`, for a body that `whole_body` gave. The history stays out of `body`."""
    if not call.bulk:
        return call.with_body(body)
    large = {name: body[name] for name in body if name in _HISTORY or name not in call.body}
    large = {name: value for name, value in large.items() if isinstance(value, (list, str))}
    call = call.with_body({name: body[name] for name in body if name not in large})
    bulk = await off_loop(True, _encode_bulk, large) if large else ()
    return replace(call, bulk=bulk, large_fields=large)


def _parse_bulk(bulk: Sequence[bytes]) -> dict[str, Any]:
    # A hook in Python lets the event loop run while a thread parses.
    fields: dict[str, Any] = json.loads(b"".join([b"{", *bulk]), object_hook=lambda entry: entry)
    return fields


def _encode_bulk(fields: Mapping[str, Any]) -> list[bytes]:
    data = "".join(json.JSONEncoder().iterencode(fields)).encode()
    return [data[start : start + _PIECE_BYTES] for start in range(1, len(data), _PIECE_BYTES)]


async def off_loop(is_large: bool, function: Callable[..., T], *arguments: Any) -> T:
    """`function` must let go of the interpreter often, as Python code does."""
    if not is_large:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)
