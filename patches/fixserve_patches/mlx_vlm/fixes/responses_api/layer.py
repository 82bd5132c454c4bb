"""Serves Responses from chat completions, but for the requests that only the server can answer.

Those are summaries of a history, the built-in tools that it can describe, and replies that can be
paused. They get their stored history from the gateway too, and their responses are stored there.
"""

from collections.abc import AsyncIterable, AsyncIterator, Collection
from typing import Any, ClassVar

from fixserve import Chunk, RequestError
from fixserve.gateway.bodies import off_loop, with_whole_body
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol import sse
from fixserve.protocol.dialect import error_told_by
from fixserve.protocol.paths import Body, objects_in
from fixserve.protocol.responses.request import PlainRequest
from fixserve.protocol.responses.tools import Tools
from fixserve.protocol.responses.writer import ResponseWriter
from fixserve.protocol.translation import OUT_OF_RANGE, UNSUPPORTED
from fixserve_patches.gateway.responses_api import ResponsesApi

_OWN_KINDS = (
    *("shell", "shell_call", "shell_call_output"),
    *("apply_patch", "apply_patch_call", "apply_patch_call_output"),
    *("compaction", "compaction_trigger"),
)
_OWN_FIELDS = (
    *("context_management", "transient_context", "tool_result_context"),
    *("resumable", "continuation"),
)
# Clients that check types would refuse these events, so they become comments.
_PRIVATE_EVENTS = ("response.prompt_progress", "response.generation_progress")


class MlxVlmResponses(ResponsesApi):
    """Gives reasoning as a summary too, where the server's own route has it."""

    added_routes: ClassVar[Collection[str]] = (
        *ResponsesApi.added_routes,
        *("/v1/responses/compact", "/responses/compact"),
    )
    has_summaries = True
    takes_any_type = True

    def for_server(self, chat: dict[str, Any], given: Body) -> Body:
        if given.get("reasoning") is not None:
            chat["reasoning"] = given["reasoning"]
        return super().for_server(chat, given)

    async def reply_to(
        self, request: GatewayRequest, given: Body, expanded: Body, call_next: CallNext
    ) -> AsyncIterator[Chunk]:
        try:
            if not _needs_own_route(request.route, expanded):
                return await super().reply_to(request, given, expanded, call_next)
            is_large = bool(request.bulk)
            plain = await off_loop(is_large, PlainRequest, expanded, self.note_left_out, _OWN_KINDS)
            body = plain.body
            tools = plain.tools
        except RequestError as error:
            if error.code in (UNSUPPORTED, OUT_OF_RANGE):
                raise
            # The server may take it, and has its own words if not.
            body = dict(expanded)
            tools = Tools(self.note_left_out)
        writer = self.writer_for(request, given, expanded, tools)
        writer.has_started = True  # the server opens the stream itself
        request.state.writer = writer
        return _completed(call_next(await with_whole_body(request, body)), writer)


def _needs_own_route(route: str, body: Body) -> bool:
    if route.endswith("/compact") or any(body.get(name) for name in _OWN_FIELDS):
        return True
    parts = [*objects_in(body.get("tools")), *objects_in(body.get("input"))]
    return any(part.get("type") in _OWN_KINDS for part in parts)


async def _completed(reply: AsyncIterable[Chunk], writer: ResponseWriter) -> AsyncIterator[Chunk]:
    """Yield the server's own reply, with the fields that the API requires."""
    async for chunk in reply:
        kind = chunk.json.get("type")
        if chunk.is_whole:
            yield _completed_whole(chunk, writer)
        elif kind in _PRIVATE_EVENTS:
            yield Chunk.of(b": %s\n\n" % sse.data_of(chunk).replace(b"\n", b" "), chunk.dialect)
        elif kind:
            events = (writer.dialect.encode(event) for event in writer.completed_events(chunk.json))
            yield Chunk.of(b"".join(events), chunk.dialect)
        else:
            yield chunk


def _completed_whole(chunk: Chunk, writer: ResponseWriter) -> Chunk:
    if chunk.json.get("object") == "response":
        return chunk.edited(writer.completed_response)
    if chunk.status >= 400 and "detail" in chunk.json:  # FastAPI's own form
        return chunk.edited(lambda reply: {**reply, **error_told_by(reply, chunk.status).body()})
    return chunk
