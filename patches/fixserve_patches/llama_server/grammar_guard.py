"""A grammar or a schema is obeyed or refused, never dropped."""

import asyncio
import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from fixserve import ApiError, record
from fixserve.events import refusal
from fixserve.gateway import sse
from fixserve.gateway.backend import Layer
from fixserve.gateway.exchange import Call, Head, Relay, Sink
from fixserve_patches.grammar.bounds import GrammarError, expand_large_bounds
from fixserve_patches.grammar.schemas import Rewriter
from fixserve_patches.grammar.syntax import check_grammar
from fixserve_patches.grammar.validation import violation
from fixserve_patches.llama_server.dialects import DIALECTS, Dialect, Part, Path
from fixserve_patches.llama_server.prompts import Reader
from fixserve_patches.llama_server.version import is_numbered

# The schemas that the reply has to be checked against: its own under None, and those of tools.
Relaxed = dict[str | None, Any]

_MAX_NAMED_TOKENS = 64
_DASH_OR_OTHER_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


class GrammarGuard(Layer):
    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        if (dialect := DIALECTS.get(call.route)) is None:
            await onward(call, sink)
            return
        body, relaxed = _rewrite_schemas(dialect, call.body)
        grammar = body.get("grammar")
        if isinstance(grammar, str) and grammar and not grammar.startswith("%llguidance"):
            rewritten = await self._rewrite_grammar(call, grammar)
            body = body if rewritten == grammar else {**body, "grammar": rewritten}
        if body is not call.body:
            record(self.fix_id, "repaired", "rewrote a grammar or a schema")
            call = call.with_body(body)
        if not relaxed:
            await onward(call, sink)
            return
        checked = _Checked(sink, dialect, relaxed, self.fix_id)
        await onward(call, checked)
        await checked.finish()

    async def _rewrite_grammar(self, call: Call, grammar: str) -> str:
        try:
            if not is_numbered(self.link.backend.version):  # these refuse a bad grammar themselves
                return await asyncio.to_thread(expand_large_bounds, grammar)
            # Only later builds know this escape.
            grammar = _DASH_OR_OTHER_ESCAPE.sub(lambda e: r"\x2D" if e[1] == "-" else e[0], grammar)
            expanded = await asyncio.to_thread(expand_large_bounds, grammar)
            named = sorted(await asyncio.to_thread(check_grammar, grammar))
            if len(named) > _MAX_NAMED_TOKENS:
                raise GrammarError(f"it names over {_MAX_NAMED_TOKENS} tokens; write ids, as <[5]>")
            for name in named:
                if len(await Reader(self.link, call, blame=False).tokenize(name, whole=False)) > 1:
                    raise GrammarError(f"{name[:40]} is not one token of this model; quote it")
        except GrammarError as error:
            message = f"The grammar cannot be used: {error}."
            raise refusal(self.fix_id, "grammar", message, code="invalid_grammar") from None
        return expanded


def _rewrite_schemas(
    dialect: Dialect, body: Mapping[str, Any]
) -> tuple[Mapping[str, Any], Relaxed]:
    relaxed: Relaxed = {}
    for tool, path in dialect.schemas(body):
        schema = _at(body, path)
        rewriter = Rewriter(exact=tool is None)
        if (rewritten := rewriter.rewrite(schema)) != schema:
            body = _replaced(body, path, rewritten)
        if rewriter.relaxed:
            relaxed[tool] = schema
    return body, relaxed


def _at(node: Any, path: Path) -> Any:
    try:
        return reduce(getitem, path, node)
    except (KeyError, TypeError):
        return None


def _replaced(node: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    changed = copy.copy(node)
    changed[path[0]] = _replaced(node[path[0]], path[1:], value)
    return changed


class _Checked(Sink):
    """Holds back the end of a reply until the reply has been checked."""

    def __init__(self, onward: Sink, dialect: Dialect, relaxed: Relaxed, fix_id: str) -> None:
        super().__init__(onward)
        self._dialect = dialect
        self._relaxed = relaxed
        self._fix_id = fix_id
        self._parts: list[Part] = []
        self._ending: list[bytes] = []

    async def whole(self, head: Head, data: bytes) -> None:
        if head.status == 200:
            listed = sse.json_object(b'{"replies":%s}' % data).get("replies")
            for reply in listed if isinstance(listed, list) else [listed or {}]:
                self._parts += self._dialect.parts(reply)
            await self._check()
        await self.onward.whole(head, data)

    async def event(self, data: bytes) -> None:
        parts = list(self._dialect.parts(sse.parse(data)))
        self._parts += parts
        if self._ending or any(part.kind == "end" for part in parts):
            self._ending.append(data)
        else:
            await self.onward.event(data)

    async def finish(self) -> None:
        if self._ending:
            await self._check()
        for event in self._ending:
            await self.onward.event(event)

    async def _check(self) -> None:
        texts: dict[tuple[str, object], str] = defaultdict(str)
        for part in self._parts:
            texts[part.kind, part.owner] += part.text
        cut_short = any(part.kind == "end" and part.text == "length" for part in self._parts)
        calls = [key for key in texts if key[0] == "call"]
        if calls and cut_short:  # the server may have closed the last one's JSON itself
            del texts[calls[-1]]
        for (kind, index), text in texts.items():
            tool = texts.get(("name", index)) if kind == "call" else None
            if tool not in self._relaxed or kind != ("call" if calls else "content"):
                continue
            problem = await violation(self._relaxed[tool], text)
            if problem and not (cut_short and problem == "it is not JSON"):
                record(self._fix_id, "refused", "a reply that breaks its schema")
                message = (
                    f"The reply does not match its schema: {problem}. The server could not "
                    "enforce all of it. Send the request again, or simplify the schema."
                )
                param = "response_format" if tool is None else "tools"
                raise ApiError(message, status=422, param=param, code="schema_violation")
