"""Cases with grammars and schemas that end the process or are not obeyed."""

import json
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, Reply
from fixserve_compat.differential.tool_schemas import AWKWARD, LOSING, parameters
from fixserve_compat.llama_cpp.serving import load, serve, tiny_gguf
from fixserve_compat.workloads.requests import refused, still_serves

_USER = [{"role": "user", "content": "Hi"}]
_QUOTE = 18


def grammar_that_does_not_parse(lab: Lab) -> Evidence:
    """A grammar has an open bracket, in a request for a whole reply and for a stream."""
    with serve(lab) as server:
        for stream in (False, True):
            reply = server.complete("Hi", grammar="root ::= (", stream=stream)
            yield refused(f"with stream {stream} it gets 400", reply, "grammar")
        yield from still_serves(server)


def grammar_that_allows_no_token(lab: Lab) -> Evidence:
    """After its first letter the grammar wants a character that no token has."""
    with serve(lab) as server:
        reply = server.complete("Hi", grammar=r'root ::= "a" [^\x00-\U7FFFFFFF]', temperature=0)
        yield refused("it gets 400", reply, "grammar")
        yield from still_serves(server)


def _with_schema(lab: Lab, response_format: dict[str, Any]) -> Reply:
    with serve(lab) as server:
        bias = {str(_QUOTE): 50}
        return server.chat(_USER, response_format=response_format, max_tokens=9, logit_bias=bias)


def _is_a_string(claim: str, reply: Reply) -> Check:
    try:
        return Check(claim, reply.ok and isinstance(json.loads(reply.text), str), str(reply))
    except ValueError:
        return Check(claim, False, str(reply))


def long_string_in_a_schema(lab: Lab) -> Evidence:
    """A schema has a string with a maxLength of 3000."""
    schema = {"type": "string", "maxLength": 3000}
    yield _is_a_string("it is served", _with_schema(lab, {"type": "json_object", "schema": schema}))


def json_schema_format(lab: Lab) -> Evidence:
    """A request has the response_format that OpenAI's clients send."""
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "string"}}}
    yield _is_a_string("the schema is obeyed", _with_schema(lab, wanted))


def schema_that_gives_no_grammar(lab: Lab) -> Evidence:
    """A schema has an unknown type, for which upstream silently falls back to any JSON."""
    reply = _with_schema(lab, {"type": "json_object", "schema": {"type": "colour"}})
    yield refused("it gets 400", reply, "response_format")


def tools_that_do_not_compile(lab: Lab) -> Evidence:
    """A request names a tool whose schema is like those of MCP servers."""
    choice = {"type": "function", "function": {"name": "write"}}
    with serve(lab, kind="caller") as server:
        for name, shape in (AWKWARD | LOSING).items():
            tool = choice | {"function": {"name": "write", "parameters": parameters(shape)}}
            reply = server.chat(_USER, tools=[tool], tool_choice=choice, max_tokens=3)
            yield Check(f"{name}: it is served", reply.ok, str(reply))


def letters_under(path: str, grammar: str, favourite: str) -> int:
    """Return how many letters the model writes when it is biased to go on, or to stop."""
    from llama_cpp import LlamaGrammar

    llama = load(path, n_ctx=4096)
    token = llama.tokenize(b"aaaa")[0] if favourite == "letters" else llama.token_eos()
    reply = llama(
        "Hi",
        grammar=LlamaGrammar.from_string(grammar),
        logit_bias={llama.tokenize(b"aaaa")[0]: 30, token: 60},
        max_tokens=700,
        temperature=0,
    )
    return len(reply["choices"][0]["text"])


def large_bound(lab: Lab) -> Evidence:
    """The model wants to write letters for ever, and the grammar allows 2052."""
    count = lab.attempt(letters_under, tiny_gguf("dense"), 'root ::= "a"{0,2052}', "letters")
    yield Check.equal("it stops at the bound", count, 2052)


CASES = [
    Case("llama-cpp.grammar-guard", run)
    for run in (
        grammar_that_does_not_parse,
        grammar_that_allows_no_token,
        long_string_in_a_schema,
        json_schema_format,
        schema_that_gives_no_grammar,
        tools_that_do_not_compile,
        large_bound,
    )
]
