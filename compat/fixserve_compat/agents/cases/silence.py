"""Streams that have nothing to say for a while."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fixserve_compat import Check, Evidence, Lab
from fixserve_compat.agents.cases.common import asking, on_each
from fixserve_compat.agents.helper import (
    CHAT,
    ENDLESS_CALL,
    MESSAGES,
    OTHER_TOOL,
    TOOLS,
    Asker,
    user,
)
from fixserve_compat.agents.slips import tools_for

_LONGEST_SILENCE = 14
# What arrives within this time, such as the reply's head, does not count as a sign of life.
_START_SECONDS = 8
_ONE_AT_A_TIME: dict[str, tuple[object, ...]] = {
    "llama-server": ("-np", 1),
    "llama-cpp": ("--interrupt_requests", False),
}


def _stays_alive(route: str, data: bytes, stream: socket.socket) -> bool:
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    stream.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    began = time.monotonic()
    try:
        while stream.recv(2**16):
            if time.monotonic() - began > _START_SECONDS:
                return True
    except TimeoutError:
        return False
    raise RuntimeError("the stream ended, though its reply has no end")


def neither_stream_falls_silent(ask: Asker, route: str, **more: object) -> Check:
    """Start two streams that ask for an endless call, and check that both keep sending."""
    body = {"model": ask.model, "messages": [user(ENDLESS_CALL)], "stream": True, "temperature": 0}
    data = json.dumps(body | {"max_tokens": 30000} | more).encode()
    address = ("127.0.0.1", ask.server.port)
    first = socket.create_connection(address, _LONGEST_SILENCE)
    second = socket.create_connection(address, _LONGEST_SILENCE)
    with first, second, ThreadPoolExecutor() as pool:
        alive = list(pool.map(partial(_stays_alive, route, data), (first, second)))
    return Check.equal(f"neither is silent for {_LONGEST_SILENCE} s", alive, [True, True])


def long_calls(lab: Lab) -> Evidence:
    """Two streams ask for a call with no end. It is held back, or the second has to wait."""
    with asking(lab, *_ONE_AT_A_TIME.get(lab.environment.server.name, ())) as ask:
        ask(CHAT, "Hi", tools=TOOLS)
        if lab.environment.server.name == "mlx-vlm":  # its OpenAI routes have signs of life
            yield neither_stream_falls_silent(ask, MESSAGES, tools=tools_for(MESSAGES, OTHER_TOOL))
        elif lab.environment.server.name == "mlx-lm":
            yield neither_stream_falls_silent(ask, CHAT, tools=tools_for(CHAT, OTHER_TOOL))
        else:
            yield neither_stream_falls_silent(ask, CHAT, tools=TOOLS)


CASES = on_each("keep-alive", long_calls)
