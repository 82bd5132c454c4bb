"""A grammar that does not parse ends the process, and large bounds are dropped.

Refuses a grammar that does not parse, is past a limit or allows no token, and a reply's schema that
gives no grammar. Relaxes a tool's. Rewrites bounds up to 100,000 exactly. Accepts json_schema.
"""

import ctypes
import json
import math
import weakref
from dataclasses import dataclass
from typing import Any

from fixserve import (
    ModuleFix,
    Proceed,
    Request,
    RequestError,
    Scoped,
    ServerFacts,
    attached,
    refusal,
)
from fixserve.upstream import LazyModule
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.upstream import GRAMMARS, Model, native
from fixserve_patches.llama_cpp.state import PROCESS
from fixserve_patches.shared.grammar import grammar_limits, schema_limits
from fixserve_patches.shared.grammar.bounds import GrammarError, expand_large_bounds
from fixserve_patches.shared.grammar.unions import without_doubling

FIX = ModuleFix(__name__, seams=(GRAMMARS.seam("JSON_GBNF"), upstream.text_of, upstream.root_of))
# Upstream spells a bound out as one bracket inside the other, which the parser cannot follow.
_LARGEST_SPELLED_OUT = 500

# While a chat is set up, this is the schema of its reply, as JSON.
_reply_schema = Scoped[str]()
_grammars: Any = LazyModule(GRAMMARS.path)


class _Unconvertible(BaseException):
    """Gets past upstream, which answers any Exception here with a grammar for all JSON."""


@dataclass
class _ChainGrammar:
    """The native sampler for the grammar of a chain of samplers, if the chain has a grammar."""

    sampler: Any = None


def _grammar_of(chain: object) -> _ChainGrammar:
    return attached(chain, "grammar", _ChainGrammar)


def _refusal(param: str, why: str) -> RequestError:
    return refusal(FIX.id, param, f"The {param} cannot be used: {why}.", code="invalid_grammar")


def _compile(model: Model, grammar: str, root: str) -> Any:
    """Return a native sampler for a grammar, or raise GrammarError."""
    grammar_limits.check_length(grammar)
    text = expand_large_bounds(grammar)
    if text != grammar:
        FIX.record("repaired", "rewrote a large repetition bound")
    safe = grammar_limits.within_limits(text, takes_empty_loops=upstream.takes_empty_loops())
    if safe != text:
        FIX.record("repaired", "joined alternatives with the same start")
    if sampler := native.llama_sampler_init_grammar(model.vocab, safe.encode(), root.encode()):
        return sampler
    why = "llama.cpp cannot parse it; check its syntax, its root rule, and for left recursion"
    raise GrammarError(why)


@FIX.around(upstream.adding_grammar)
def _add_grammar(proceed: object, chain: Any, /, model: Model, grammar: object) -> None:
    """Keep the grammar outside the chain, which would abort on a token that it does not allow."""
    try:
        sampler = _compile(model, upstream.text_of(grammar), upstream.root_of(grammar))
    except GrammarError as error:
        if grammar not in PROCESS.tool_grammars:
            raise _refusal("grammar", str(error)) from None
        FIX.record("repaired", "relaxed a tool's schema to any JSON")
        sampler = _compile(model, _grammars.JSON_GBNF, "root")
    weakref.finalize(chain, native.llama_sampler_free, sampler)
    chain.add_custom(lambda candidates: native.llama_sampler_apply(sampler, candidates))
    _grammar_of(chain).sampler = sampler


@FIX.after(upstream.sampling)
def _sample(result: int, chain: object, /) -> None:
    """Check the sampled token against the grammar, and have the grammar go on past it."""
    sampler = _grammar_of(chain).sampler
    if sampler is None:
        return
    candidate = native.llama_token_data(result, 0.0, 0.0)
    candidates = native.llama_token_data_array(ctypes.pointer(candidate), 1, -1, False)
    native.llama_sampler_apply(sampler, ctypes.byref(candidates))
    if not math.isfinite(candidate.logit):
        raise _refusal("grammar", "it allows no token here; check it against logit_bias")
    native.llama_sampler_accept(sampler, result)


@FIX.around(upstream.spelling_out_bound)
def _repetition(
    proceed: Proceed[str],
    /,
    item_rule: str,
    min_items: int,
    max_items: int | None,
    separator_rule: str | None = None,
) -> str:
    """Write a large bound as a count in braces."""
    if max(min_items, max_items or 0) <= _LARGEST_SPELLED_OUT:
        return proceed()
    if not separator_rule:
        return _repeated(item_rule, min_items, max_items)
    most_after_first = None if max_items is None else max_items - 1
    rest = _repeated(f"{separator_rule} {item_rule}", max(min_items - 1, 0), most_after_first)
    items = f"({item_rule} {rest})"
    return items if min_items else f"{items}?"


def _repeated(rule: str, least: int, most: int | None) -> str:
    upper = "" if most is None else most
    return f"({rule}){{{least},{upper}}}"


@FIX.around(GRAMMARS.function("LlamaGrammar.from_json_schema"))
def _from_schema(proceed: Proceed[object], /, json_schema: str) -> object:
    in_chat = _reply_schema.get() is not None
    of_a_tool = in_chat and json_schema != _reply_schema.get()
    try:
        schema = json.loads(json_schema)
        schema_limits.check_limits(schema)
        relaxed = without_doubling(schema) if in_chat else schema
        if relaxed is not schema:
            FIX.record("repaired", "relaxed a recursive union")
            schema_limits.check_limits(relaxed)
            json_schema = json.dumps(relaxed)
        grammar = proceed(json_schema=json_schema)
    except Exception as error:
        if of_a_tool:  # upstream goes on with any JSON
            FIX.record("repaired", "relaxed a tool's schema to any JSON")
        if of_a_tool or not in_chat:
            raise
        raise _Unconvertible(f"{type(error).__name__}: {error}") from None
    if of_a_tool:
        PROCESS.tool_grammars.add(grammar)
    return grammar


@FIX.around(upstream.chatting)
def _chat(proceed: Proceed[object], /, response_format: object = None) -> object:
    wanted = as_json_object(response_format)
    schema = wanted.get("schema") if wanted else None
    try:
        with _reply_schema.set(json.dumps(schema)):
            return proceed(response_format=wanted)
    except _Unconvertible as error:
        why = f"its schema gives no grammar ({error}); simplify it"
        raise _refusal("response_format", why) from None


def as_json_object(response_format: Any) -> Any:
    """Turn OpenAI's `json_schema` format into the one that llama-cpp-python knows."""
    if not isinstance(response_format, dict) or response_format.get("type") != "json_schema":
        return response_format
    described = response_format.get("json_schema")
    schema = described.get("schema", {}) if isinstance(described, dict) else None
    if not isinstance(schema, dict):
        message = "response_format.json_schema must be an object that holds a schema."
        raise RequestError("response_format", message)
    if not schema:
        return {"type": "json_object"}
    return {"type": "json_object", "schema": schema}


def accept_json_schema(request: Request, facts: ServerFacts) -> dict[str, Any] | None:
    """Put a request's `response_format` in the form that the server validates."""
    wanted = request.body.get("response_format")
    if wanted is None:
        return None
    return {**request.body, "response_format": as_json_object(wanted)}


FIX.request_hooks.append(accept_json_schema)
