"""What the tests of schemas and grammars on real servers share."""

import resource
import sys

import pytest

WITH_GBNF = ["llama-cpp", "llama-cpp@0.3.16", "llama-server", "llama-server@9222"]
HEADROOM_BYTES = 2 * 2**30
GO = [{"role": "user", "content": "Go"}]


def in_ci_only_on(quick, names):
    """Returns the servers as parameters. CI has time for the `quick` ones."""
    return [
        pytest.param(n, marks=pytest.mark.full if n in quick else pytest.mark.slow) for n in names
    ]


def cap_memory(process):
    if sys.platform == "linux":
        limit = process.memory_info().vms + HEADROOM_BYTES
        resource.prlimit(process.pid, resource.RLIMIT_AS, (limit, limit))


def restarts(server):
    return server.get("/fixserve/status").events[0]["child"]["restarts"]


def as_reply(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}}
    }


def as_tool(schema, **more):
    function = {"name": "write", "description": "", "parameters": schema, **more}
    return {"tools": [{"type": "function", "function": function}]}
