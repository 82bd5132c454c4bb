"""Holds back the end of a reply until it has been checked for the keywords that were relaxed."""

from collections import defaultdict
from typing import Any

from fixserve import ApiError, record
from fixserve.gateway import sse
from fixserve.gateway.exchange import Head, Sink
from fixserve_patches.grammar.validation import UncheckedError, violation
from fixserve_patches.llama_server.dialects import Dialect, Part

# The schemas after relaxing: the reply's own under None, and those of tools under their names.
Relaxed = dict[str | None, Any]


class CheckedReply(Sink):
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
            if tool in self._relaxed and kind == ("call" if calls else "content"):
                await self._check_one(tool, text)

    async def _check_one(self, tool: str | None, text: str) -> None:
        try:
            problem = await violation(self._relaxed[tool], text)
        except UncheckedError as why:
            record(self._fix_id, "warned", f"let a reply pass unchecked, since {why}")
            return
        if problem:
            record(self._fix_id, "refused", "a reply that breaks its schema")
            message = (
                f"The reply does not match its schema: {problem}. The server could not "
                "enforce all of it. Send the request again, or simplify the schema."
            )
            param = "response_format" if tool is None else "tools"
            raise ApiError(message, status=422, param=param, code="schema_violation")
