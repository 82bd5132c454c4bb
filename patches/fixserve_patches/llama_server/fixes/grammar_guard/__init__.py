"""A grammar or a schema is obeyed or refused, never dropped. A tool's is relaxed if it must be."""

import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fixserve import Chunk, record, refusal
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import Body, Path, at, replaced
from fixserve_patches.gateway.checked_reply import CheckedEnding, Checks
from fixserve_patches.gateway.endings import with_ending
from fixserve_patches.llama_server.adapter import dialects, version
from fixserve_patches.llama_server.fixes.grammar_guard.dead_ends import (
    check_named_tokens,
    without_bans,
)
from fixserve_patches.llama_server.fixes.grammar_guard.native_limits import (
    check_native_fields,
    lacks_llguidance,
    max_schema_depth,
)
from fixserve_patches.llama_server.fixes.grammar_guard.tool_schemas import ToolSchemas
from fixserve_patches.shared.grammar import grammar_limits, schema_limits
from fixserve_patches.shared.grammar.bounds import TOKEN, GrammarError, expand_large_bounds
from fixserve_patches.shared.grammar.rules import has_dead_end
from fixserve_patches.shared.grammar.schemas import Rewriter
from fixserve_patches.shared.grammar.syntax import check_grammar
from fixserve_patches.shared.grammar.unions import without_doubling
from fixserve_patches.shared.grammar.validation import check_all, check_relaxed

# Each route hands on the fields of the others.
_REPLY_SCHEMAS = dict.fromkeys(
    path for dialect in dialects.DIALECTS.values() for _, path in dialect.schemas({})
)
_DASH_OR_OTHER_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_DOES_NOT_COMPILE = re.compile("schema|grammar|generate parser", re.IGNORECASE)


def _is_about_compiling(chunk: Chunk) -> bool:
    """Return whether the server has refused a request because it could not make its grammar."""
    error = chunk.error if chunk.status in (400, 500) else None
    return bool(error and _DOES_NOT_COMPILE.search(error.message[:270]))


def _with_a_schema_for_any_json(body: Body) -> Body:
    """Return a chat that asks for any JSON with a schema, since numbered builds drop an empty one.

    Beside tools it stays as it is. With a schema, these builds would allow no call.
    """
    if any(map(body.get, ("tools", "grammar", "json_schema"))):
        return body
    kind = at(body, ("response_format", "type"))
    is_any_object = kind == "json_object" and not at(body, ("response_format", "schema"))
    is_empty = (
        kind == "json_schema" and at(body, ("response_format", "json_schema", "schema")) == {}
    )
    if not (is_any_object or is_empty):
        return body
    return {**body, "response_format": {"type": "json_object", "schema": {"type": "object"}}}


class GrammarGuard(Layer):
    """Rewrites what the server would compile, and checks the reply for what was relaxed."""

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._tools = ToolSchemas(child)

    def applies_to(self, request: GatewayRequest) -> bool:
        # A route that only renders a chat compiles its tools too.
        return request.route in dialects.DIALECTS or dialects.renders_a_chat(request.route)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        check_native_fields(self.fix_id, request.body)
        request, reply_checks = await self._rewrite_constraints(request)
        tools = await self._tools.of(request, dialects.DIALECTS.get(request.route, dialects.CHAT))
        first_refusal = None
        while True:
            body = tools.put_into(request.body)
            if body is not request.body:
                record(self.fix_id, "repaired", "relaxed a tool's schema")
            checks: Checks = {name: partial(check_relaxed, s) for name, s in tools.relaxed.items()}
            checks |= reply_checks
            reply = aiter(call_next(request.with_body(body)))
            if checks and request.route in dialects.DIALECTS:
                reply = with_ending(reply, CheckedEnding(checks, self.fix_id))
            has_compiled = True
            async for chunk in reply:
                if chunk.head and tools and _is_about_compiling(chunk):
                    has_compiled = False
                    first_refusal = first_refusal or chunk
                else:
                    yield chunk
            if has_compiled:
                break
            if not await tools.relax_further(request):
                assert first_refusal is not None
                yield first_refusal
                return
        if first_refusal is not None:
            tools.remember()

    async def _rewrite_constraints(self, request: GatewayRequest) -> tuple[GatewayRequest, Checks]:
        """Return the request with its reply's grammar and schema made safe, and what to check."""
        body = request.body
        checks: Checks = {}
        for path in _REPLY_SCHEMAS:
            schema = at(body, path)
            if isinstance(schema, dict):
                rewritten, needed = await off_loop(True, self._rewrite_schema, schema, path)
                if rewritten != schema:
                    body = replaced(body, path, rewritten)
                checks |= needed
        grammar = body.get("grammar")
        if grammar and isinstance(grammar, str):
            rewritten = await self._rewrite_grammar(request, grammar)
            if rewritten != grammar:
                body = {**body, "grammar": rewritten}
        if version.is_numbered(self.backend.version):
            body = without_bans(self.fix_id, body)
            if request.is_chat and not request.bulk:  # the tools of a very large body are unseen
                body = _with_a_schema_for_any_json(body)
        if body is request.body:
            return request, checks
        record(self.fix_id, "repaired", "rewrote a grammar or a schema")
        return request.with_body(body), checks

    def _rewrite_schema(self, schema: Any, path: Path) -> tuple[Any, Checks]:
        """Return the schema to send, and the check that the reply then needs, if any."""
        max_depth = max_schema_depth(self.backend.version)
        try:
            schema_limits.check_limits(schema, max_depth)
            merged = without_doubling(schema)
            if merged is not schema:
                schema_limits.check_limits(merged, max_depth)
        except schema_limits.SchemaLimitError as error:
            param = str(path[0])
            message = f"The schema of {param} cannot be used: {error}. Simplify it."
            raise refusal(self.fix_id, param, message, code="invalid_grammar") from None
        rewriter = Rewriter(exact=True)
        rewritten = rewriter.rewrite(merged)
        if merged is not schema:
            return rewritten, {None: partial(check_all, schema)}
        if rewriter.relaxed:
            return rewritten, {None: partial(check_relaxed, rewritten)}
        return rewritten, {}

    async def _rewrite_grammar(self, request: GatewayRequest, grammar: str) -> str:
        # Later builds refuse a bad grammar themselves.
        is_numbered = version.is_numbered(self.backend.version)
        try:
            grammar_limits.check_length(grammar)
            if grammar.startswith("%llguidance"):
                binary = self.backend.program[0]
                if is_numbered and await off_loop(True, lacks_llguidance, binary):
                    raise GrammarError("this build has no llguidance; write it in GBNF")
                return grammar
            expanded, named = await off_loop(True, _checked if is_numbered else _expanded, grammar)
            await check_named_tokens(self.child, request, named, self.fix_id)
        except GrammarError as error:
            message = f"The grammar cannot be used: {error}."
            raise refusal(self.fix_id, "grammar", message, code="invalid_grammar") from None
        return expanded


def _expanded(grammar: str) -> tuple[str, set[str]]:
    expanded = expand_large_bounds(grammar)
    return grammar_limits.within_limits(expanded, takes_empty_loops=True), set()


def _checked(grammar: str) -> tuple[str, set[str]]:
    """Return the grammar to send, and the tokens that it names."""
    # Only later builds know this escape.
    grammar = _DASH_OR_OTHER_ESCAPE.sub(lambda e: r"\x2D" if e[1] == "-" else e[0], grammar)
    expanded, _ = _expanded(grammar)
    if any(has_dead_end(token["item"]) for token in TOKEN.finditer(grammar) if token["item"]):
        raise GrammarError("it asks for a NUL, or has a class with no character; leave that out")
    return expanded, check_grammar(grammar)
