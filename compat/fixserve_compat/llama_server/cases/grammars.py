"""Cases with grammars and schemas that the server drops or fails on."""

import json
import re
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.differential.tool_schemas import AWKWARD, LOSING, parameters
from fixserve_compat.llama_server.serving import TOOLS_FLAGS, serve, token_id

FIX = "llama-server.grammar-guard"
ASK = [{"role": "user", "content": "Go"}]
# This is one token of 32 letters, so that a long string takes few steps.
DASHES = "-" * 32


def grammar_that_does_not_parse(lab: Lab) -> Evidence:
    """Grammars have slips of syntax, a missing rule, left recursion, or an unknown token."""
    slips = [
        "root ::= (",
        'rot ::= "a"',
        "root ::= other",
        'root ::= root "a"',
        "root ::= <no such>",
    ]
    with serve(lab) as server:
        for grammar in slips:
            reply = server.complete("Go", grammar=grammar, max_tokens=2)
            yield Check(f"{grammar} gets 400", reply.status == 400, str(reply))


def large_bound(lab: Lab) -> Evidence:
    """Grammars have bounds of 2000 and more, alone and as the product of two."""
    grammars = {
        'root ::= "-"{0,2100} "a"': 2100,
        'root ::= "-"{2500} "a"': 2500,
        'root ::= ("-"{0,700}){3} "a"': 2100,
        'root ::= "-"{0,100000} "a"': 3200,
    }
    with serve(lab) as server:
        biases = {token_id(server, DASHES): 60, token_id(server, "-"): 30}
        for grammar, length in grammars.items():
            reply = server.complete("Go", grammar=grammar, max_tokens=100, logit_bias=biases)
            found = re.fullmatch("(-*)a?", reply.text)
            yield Check.equal(f"{grammar} allows this many", found and len(found[1]), length)


def _as_json(server: LiveServer, schema: Any, biases: dict[str, int], **settings: Any) -> Reply:
    wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    biases = {token_id(server, text): bias for text, bias in biases.items()}
    body = {"max_tokens": 150, "temperature": 0, "logit_bias": biases, **settings}
    return server.chat(ASK, response_format=wanted, **body)


def _holding(value: Any) -> dict[str, Any]:
    """Return the schema of an object whose only property has the schema `value`."""
    properties = {"properties": {"a": value}, "required": ["a"], "additionalProperties": False}
    return {"type": "object", **properties}


def large_bounds_in_a_schema(lab: Lab) -> Evidence:
    """A string's length and a pattern's bound, deep in a schema, are enforced exactly."""
    strings = {
        "maxLength": {"type": "string", "maxLength": 2100},
        "minLength and maxLength": {"type": "string", "minLength": 2100, "maxLength": 2100},
        "pattern": {"type": "string", "pattern": "^[-]{0,2100}$"},
    }
    with serve(lab) as server:
        for name, string in strings.items():
            listed = {"type": "array", "items": {"anyOf": [string]}, "minItems": 1, "maxItems": 1}
            schema = _holding(listed)
            reply = _as_json(
                server, schema, {DASHES: 90, "-": 60, '"': 30, "{": 30, "]": 30, "}": 30}
            )
            length = len(re.findall("-", reply.text)) if reply.ok else str(reply)
            yield Check.equal(f"{name} of 2100 gives a string this long", length, 2100)


def pattern_with_escapes(lab: Lab) -> Evidence:
    """A pattern has `\\d` and the like, which the server cannot turn into a grammar."""
    pattern = r"^\d{3}\-[\w\.]{2}\/x$"
    with serve(lab) as server:
        schema = {"type": "string", "pattern": pattern}
        reply = server.complete("Go", json_schema=schema, max_tokens=12, temperature=0)
    holds = reply.ok and re.match(pattern, reply.text.strip().strip('"')) is not None
    yield Check("the reply matches it", holds, str(reply))


def bound_that_is_relaxed(lab: Lab) -> Evidence:
    """An array's bound cannot be rewritten, so the reply is checked against it."""
    short = {"]": 60, "}": 60, "{": 60, '"': 30}
    with serve(lab) as server:
        schema = _holding({"type": "array", "items": {"type": "null"}, "maxItems": 100_000})
        reply = _as_json(server, schema, short)
        has_empty_array = "[]" in "".join(reply.text.split())
        yield Check("a reply within it is delivered", reply.ok and has_empty_array, str(reply))
        for stream in (False, True):
            schema = _holding({"type": "array", "items": {"type": "null"}, "minItems": 2500})
            reply = _as_json(server, schema, short, stream=stream)
            names_the_bound = "minItems" in str(reply.error)
            holds = names_the_bound and not any(choice["finish_reason"] for choice in reply.choices)
            yield Check(f"a violation is reported (stream: {stream})", holds, str(reply))


def large_bound_in_a_tool(lab: Lab) -> Evidence:
    """A tool takes a long string, as those of coding agents do. Then a call breaks its bound."""
    with serve(lab, *TOOLS_FLAGS, kind="caller") as server:

        def call(string: dict[str, Any]) -> Reply:
            function = {"name": "write", "parameters": _holding({"type": "string", **string})}
            tools = [{"type": "function", "function": function}]
            settings = {
                "tool_choice": "required",
                "parallel_tool_calls": False,
                "max_tokens": 80,
                "temperature": 0,
            }
            return server.chat(ASK, tools=tools, **settings)

        reply = call({"maxLength": 100_000})
        calls = reply.choices[0]["message"].get("tool_calls", ()) if reply.ok else ()
        arguments = [json.loads(made["function"]["arguments"]) for made in calls]
        yield Check("the call is made", arguments == [{"a": ""}], f"{reply} {arguments}")
        reply = call({"minLength": 2500})
        yield Check("a violation is reported", "minLength" in str(reply.error), str(reply))


def tools_that_do_not_compile(lab: Lab) -> Evidence:
    """Tools have schemas like those of MCP servers. A sound tool beside each must stay as it is."""
    sound = {"name": "read", "parameters": _holding({"type": "string", "pattern": "^[a-z]*$"})}
    settings = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    off = lab.without("llama-server.tool-calls")  # the limit cuts some calls, which then are text
    with serve(lab, *TOOLS_FLAGS, kind="caller", variables=off) as server:
        for name, shape in (AWKWARD | LOSING).items():
            functions = ({"name": "write", "parameters": parameters(shape)}, sound)
            tools = [{"type": "function", "function": function} for function in functions]
            reply = server.chat(ASK, tools=tools, max_tokens=30, **settings)
            is_made = reply.ok and reply.choices[0]["message"].get("tool_calls")
            shown = server.post("/apply-template", {"messages": ASK, "tools": tools}).events[0]
            holds = is_made and '"pattern": "^[a-z]*$"' in shown.get("prompt", "")
            yield Check(f"{name}: a call is made", holds, str(reply))


def any_json(lab: Lab) -> Evidence:
    """A chat asks for JSON, with no schema or with an empty one."""
    empty = {"type": "json_schema", "json_schema": {"name": "any", "schema": {}}}
    explicit = {"type": "json_object", "schema": {"type": "object"}}
    with serve(lab) as server:

        def text_under(wanted: object) -> str:
            messages = [{"role": "user", "content": "Hi"}]
            return server.chat(messages, max_tokens=6, temperature=0, response_format=wanted).text

        free = text_under({"type": "text"})
        yield Check("a schema changes the reply", text_under(explicit) != free, free)
        for name, wanted in (("json_object", {"type": "json_object"}), ("an empty schema", empty)):
            text = text_under(wanted)
            yield Check(f"{name} is enforced", text.lstrip()[:1] in ("", "{", "`"), repr(text))


CASES = [
    Case(FIX, any_json),
    Case(FIX, tools_that_do_not_compile),
    Case(FIX, grammar_that_does_not_parse),
    Case(FIX, large_bound),
    Case(FIX, large_bounds_in_a_schema),
    Case(FIX, pattern_with_escapes),
    Case(FIX, bound_that_is_relaxed),
    Case(FIX, large_bound_in_a_tool),
]
