"""What the tests of schemas and grammars on real servers share."""

import resource
import sys

from tiers import tiered

WITH_GBNF = ["llama-cpp", "llama-cpp@0.3.16", "llama-server", "llama-server@9222"]
HEADROOM_BYTES = 2 * 2**30
GO = [{"role": "user", "content": "Go"}]


def in_ci_only_on(chosen, names):
    """Return the servers as parameters: the `chosen` ones in the full tier, and the rest slow."""
    return tiered(names, full=chosen, slow=set(names) - set(chosen))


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
