"""A grammar or a schema is obeyed or refused, never dropped. A tool's is relaxed if it must be."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from fixserve import Chunk, record, refusal
from fixserve.gateway.backend import Call, ChildClient, Head, Layer, Relay, Sink, off_loop
from fixserve.protocol.paths import Path, at, replaced
from fixserve.protocol.request import PLAIN
from fixserve_patches.gateway.checked_reply import CheckedReply, Checks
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

# Each route hands on fields of the others, and Messages and Responses all in `extra_params`.
_HOLDERS: tuple[Path, ...] = ((), ("extra_params",))
_REPLY_SCHEMAS = dict.fromkeys(
    path for dialect in dialects.DIALECTS.values() for _, path in dialect.schemas({})
)
_DASH_OR_OTHER_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_DOES_NOT_COMPILE = re.compile("schema|grammar|generate parser", re.IGNORECASE)
# These compile the tools too, though they generate nothing.
_ONLY_RENDERS = re.compile(r"/(count|input)_tokens$")


class _NoGrammarError(Exception):
    def __init__(self, head: Head, data: bytes) -> None:
        self.reply = head, data


class _CompileWatch(Sink):
    async def whole(self, head: Head, data: bytes) -> None:
        error = Chunk.of(data, PLAIN).error if head.status in (400, 500) else None
        if error and _DOES_NOT_COMPILE.search(error.message[:270]):
            raise _NoGrammarError(head, data)
        await self.onward.whole(head, data)


class GrammarGuard(Layer):
    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        self._tools = ToolSchemas(link)

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        route = _ONLY_RENDERS.sub("", call.route).replace("/apply-template", "/chat/completions")
        if (dialect := dialects.DIALECTS.get(route)) is None:
            await onward(call, sink)
            return
        check_native_fields(self.fix_id, call.body)
        call, reply_checks = await self._rewrite_constraints(call)
        tools, first_error = await self._tools.of(call, dialect), None
        while True:
            if (body := tools.put_into(call.body)) is not call.body:
                record(self.fix_id, "repaired", "relaxed a tool's schema")
            attempt = call if body is call.body else call.with_body(body)
            checks: Checks = {name: partial(check_relaxed, s) for name, s in tools.relaxed.items()}
            checks = checks | reply_checks if call.route in dialects.DIALECTS else {}
            checked = CheckedReply(sink, call, checks, self.fix_id) if checks else None
            try:
                await onward(attempt, _CompileWatch(checked or sink) if tools else checked or sink)
                break
            except _NoGrammarError as error:
                first_error = first_error or error
            if not await tools.relax_further(call):
                await sink.whole(*first_error.reply)
                return
        if first_error:
            tools.remember()
        if checked:
            await checked.finish()

    async def _rewrite_constraints(self, call: Call) -> tuple[Call, Checks]:
        """Returns the call with the grammar and the schema of the reply itself made safe."""
        body: Mapping[str, Any] = call.body
        checks: Checks = {}
        for holder in _HOLDERS:
            for path in ((*holder, *place) for place in _REPLY_SCHEMAS):
                if isinstance(schema := at(body, path), dict):
                    rewritten, needed = await off_loop(True, self._rewrite_schema, schema, path)
                    body = body if rewritten == schema else replaced(body, path, rewritten)
                    checks |= needed
            path = (*holder, "grammar")
            if isinstance(grammar := at(body, path), str) and grammar:
                rewritten = await self._rewrite_grammar(call, grammar)
                body = body if rewritten == grammar else replaced(body, path, rewritten)
        if version.is_numbered(self.link.backend.version):
            body = without_bans(self.fix_id, body)
        if body is call.body:
            return call, checks
        record(self.fix_id, "repaired", "rewrote a grammar or a schema")
        return call.with_body(body), checks

    def _rewrite_schema(self, schema: Any, path: Path) -> tuple[Any, Checks]:
        """Returns the schema to send, and the check that the reply then needs, if any."""
        max_depth = max_schema_depth(self.link.backend.version)
        try:
            schema_limits.check_limits(schema, max_depth)
            if (merged := without_doubling(schema)) is not schema:
                schema_limits.check_limits(merged, max_depth)
        except schema_limits.SchemaLimitError as error:
            param = str(path[0])
            message = f"The schema of {param} cannot be used: {error}. Simplify it."
            raise refusal(self.fix_id, param, message, code="invalid_grammar") from None
        rewriter = Rewriter(exact=True)
        rewritten = rewriter.rewrite(merged)
        if merged is not schema:
            return rewritten, {None: partial(check_all, schema)}
        return rewritten, {None: partial(check_relaxed, rewritten)} if rewriter.relaxed else {}

    async def _rewrite_grammar(self, call: Call, grammar: str) -> str:
        # Later builds refuse a bad grammar themselves.
        is_numbered = version.is_numbered(self.link.backend.version)
        try:
            grammar_limits.check_length(grammar)
            if grammar.startswith("%llguidance"):
                binary = self.link.backend.program[0]
                if is_numbered and await off_loop(True, lacks_llguidance, binary):
                    raise GrammarError("this build has no llguidance; write it in GBNF")
                return grammar
            expanded, named = await off_loop(True, _checked if is_numbered else _expanded, grammar)
            await check_named_tokens(self.link, call, named, self.fix_id)
        except GrammarError as error:
            message = f"The grammar cannot be used: {error}."
            raise refusal(self.fix_id, "grammar", message, code="invalid_grammar") from None
        return expanded


def _expanded(grammar: str) -> tuple[str, set[str]]:
    expanded = expand_large_bounds(grammar)
    return grammar_limits.within_limits(expanded, takes_empty_loops=True), set()


def _checked(grammar: str) -> tuple[str, set[str]]:
    """Returns the grammar to send, and the tokens that it names."""
    # Only later builds know this escape.
    grammar = _DASH_OR_OTHER_ESCAPE.sub(lambda e: r"\x2D" if e[1] == "-" else e[0], grammar)
    expanded, _ = _expanded(grammar)
    if any(has_dead_end(token["item"]) for token in TOKEN.finditer(grammar) if token["item"]):
        raise GrammarError("it asks for a NUL, or has a class with no character; leave that out")
    return expanded, check_grammar(grammar)
