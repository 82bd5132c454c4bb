"""A stream that waits for a restart gets signs of life. The restart's length is injected."""

import json
import os
import shlex
import signal
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from support import eventually

from fixserve_compat import Reply
from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.helper import CHAT, GREETING, MESSAGES, RESPONSES, said_in, user
from fixserve_compat.workloads.killing import server_pid

pytestmark = pytest.mark.full

# A gateway that knows the key to be right writes the signs of life in the client's own API.
OPENINGS = {MESSAGES: [b"event: message_start\n"], RESPONSES: [b"event: response.created\n"]}
KEY_FLAGS = {"llama-server": "--api-key", "llama-cpp": "--api_key", "mlx-vlm": "--api-key"}


def wait_at_each_start(lab, gate):
    """The server's program starts only while the file `gate` is absent."""
    wrapper = lab.directory / "bin" / "slow-start"
    wrapper.parent.mkdir()
    if lab.environment.binary:
        waiting = f"while [ -e {shlex.quote(str(gate))} ]; do sleep 0.1; done"
        real = shlex.quote(str(lab.environment.binary))
        wrapper.write_text(f'#!/bin/sh\n{waiting}\nexec {real} "$@"\n')
        wrapper.chmod(0o700)
        lab.environment = replace(lab.environment, binary=str(wrapper))
        return {}
    (wrapper.parent / "sitecustomize.py").write_text(
        f"import os, time\nwhile os.path.exists({str(gate)!r}):\n    time.sleep(0.1)\n"
    )
    return {"PYTHONPATH": str(wrapper.parent)}


def state_of_child(server):
    return server.get("/fixserve/status").events[0]["child"]["state"]


def send(ask, route, key):
    turns = {"input" if route == RESPONSES else "messages": [user("Hi")]}
    body = {"model": ask.model, "stream": True, "temperature": 0, "max_tokens": 200, **turns}
    connection = ask.server.connection()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    connection.request("POST", route, json.dumps(body), headers)
    return connection


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("llama-server", "9222"),
        ("mlx-lm", "0.32.2"),
        pytest.param("llama-cpp", "0.3.16", marks=pytest.mark.slow),
        pytest.param("mlx-vlm", "0.8.6", marks=pytest.mark.slow),
    ],
)
def test_a_new_stream_hears_from_the_gateway_while_the_server_restarts(labs, name, version):
    lab = labs(name, version)
    gate = lab.directory / "gate"
    variables = wait_at_each_start(lab, gate)
    flags = (KEY_FLAGS[name], "sesame") if name in KEY_FLAGS else ()
    options = {"ready": None} if name == "mlx-vlm" else {}  # its /health needs the key
    with asking(lab, *flags, variables=variables, **options) as ask, ExitStack() as stack:
        ask.server.headers["Authorization"] = "Bearer sesame"
        eventually(lambda: ask(CHAT, "Hi").reply.ok, 90, pause=0.5)
        gate.touch()
        os.kill(server_pid(ask.server), signal.SIGKILL)
        eventually(lambda: state_of_child(ask.server) == "starting")
        assert ask.server.get("/health").status == 503

        ask.server.timeout = 30
        routes = (CHAT, MESSAGES, RESPONSES)
        connections = [stack.enter_context(closing(send(ask, r, "sesame"))) for r in routes]
        stranger = stack.enter_context(closing(send(ask, CHAT, "wrong")))
        responses = [connection.getresponse() for connection in connections]
        assert [response.status for response in responses] == [200] * 3
        for route, response in zip(routes, responses, strict=True):
            assert response.readline() in (b":\n", *OPENINGS.get(route, ())), route

        gate.unlink()
        for route, response in zip(routes, responses, strict=True):
            events = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
            assert said_in(route, Reply(200, events)).text == GREETING, route
        assert stranger.getresponse().status == (401 if flags else 200)
