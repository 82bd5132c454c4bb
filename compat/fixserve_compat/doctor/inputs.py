"""Checks that large schemas are obeyed, and that no request ends the server."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fixserve_compat.doctor.findings import Finding
from fixserve_compat.doctor.server_probe import Asked, ServerProbe

_KEY = "zqx"
_START = f'{{"{_KEY}":"'
_SECONDS_TO_RECOVER = 60
# Each ends one of the servers. The fix that cures it is beside it.
_KILLERS: list[tuple[dict[str, Any], str]] = [
    ({"top_k": 10**7, "temperature": 0.7}, "request-checks"),
    ({"stop": [1]}, "request-checks"),
    ({"logit_bias": {"99999999": 5}}, "request-checks"),
    ({"grammar": "root ::= ("}, "grammar-guard"),
    ({"grammar": "%llguidance {}"}, "grammar-guard"),
]


def _with_schema(probe: ServerProbe, length: int) -> tuple[Asked, bool]:
    """Return the reply, and whether it begins as only that schema could make it begin."""
    string = {"type": "string", "maxLength": length}
    schema = {
        "type": "object",
        "properties": {_KEY: string},
        "required": [_KEY],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    reply = probe.ask(probe.fresh("Say hello."), response_format=wanted, max_tokens=40)
    text = re.sub(r"\s|^```(json)?", "", reply.text.strip())
    return reply, reply.ok and bool(text) and _START.startswith(text[: len(_START)])


def large_schemas(probe: ServerProbe) -> Iterator[Finding]:
    """Send a schema with a small bound, and then one with a large bound."""
    question = "Is a schema with a large bound obeyed?"
    cures = {"*": "grammar-guard"}
    reply, obeyed = _with_schema(probe, 20)
    if not obeyed:
        crashed = (reply.status or 500) >= 500 and probe.kind == "llama-cpp"
        evidence = [f"Not even a response_format with maxLength 20 is enforced: {reply}"]
        yield Finding(question, "fault" if crashed else "cannot tell", evidence, cures, [reply])
        return
    reply, obeyed = _with_schema(probe, 3000)
    yield Finding(
        question, "sound" if obeyed else "fault", [f"with maxLength 3000: {reply}"], cures, [reply]
    )


def killers(probe: ServerProbe) -> Iterator[Finding]:
    """Send requests that are known to end a server, until one does."""
    question = "Does one request end the server?"
    evidence = []
    probe.server.timeout = _SECONDS_TO_RECOVER
    for settings, cure in _KILLERS:
        reply = probe.ask(probe.fresh("Hello"), None, **settings)
        after = probe.ask(probe.fresh("Hello"), max_tokens=1)
        evidence.append(f"{json.dumps(settings)}: {reply}")
        if not after.ok:
            yield Finding(
                question,
                "fault",
                [evidence[-1], f"the next request: {after}"],
                {"*": cure},
                [reply, after],
            )
            return
    yield Finding(question, "sound", evidence)
