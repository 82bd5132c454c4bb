"""The layer of `messages-api`."""

from functools import partial
from typing import ClassVar

from fixserve import RequestError, record
from fixserve.gateway.backend import Call, Head, Layer, Relay, Sink, off_loop
from fixserve.gateway.bodies import whole_body, with_whole_body
from fixserve.host.settings import DEFAULT_MODEL
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.paths import Body
from fixserve_patches.gateway.apis import COUNT_ONLY, messages_request
from fixserve_patches.gateway.apis.errors import error_told_by
from fixserve_patches.gateway.apis.messages_reply import MessageWriter, completed
from fixserve_patches.gateway.apis.translation import as_chat_call, translate
from fixserve_patches.shared.history.content import without

_MESSAGES, _COUNT = "/v1/messages", "/v1/messages/count_tokens"


class MessagesApi(Layer):
    added_routes: ClassVar[tuple[str, ...]] = (_MESSAGES, _COUNT)

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        if call.route not in self.added_routes:
            return await onward(call, sink)
        is_own, given = await self.backend.has_route(self.link, call.route), await whole_body(call)
        try:
            body = await off_loop(bool(call.bulk), messages_request.plain, given, self._left_out)
        except RequestError:
            if not is_own:
                raise
            body = given  # the server may take it, and has its own words if not
        if is_own:
            call = call if body == given else await with_whole_body(call, body)
            return await onward(call, _Completed(sink, call))
        chat = await off_loop(bool(call.bulk), messages_request.as_chat, body)
        if call.route == _MESSAGES:
            writer = MessageWriter(body.get("model") or DEFAULT_MODEL)
            return await translate(call, chat, writer, sink, onward)
        count = without(chat, "stream", "stream_options") | {COUNT_ONLY: True, "max_tokens": 1}
        count_call = await as_chat_call(call, count)
        return await onward(count_call, _Count(sink, count_call))

    def _left_out(self, what: str) -> None:
        record(self.fix_id, "warned", f"left out {what}", once=True)


class _Completed(Sink):
    """The server's own reply, with the fields that the API requires."""

    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward)
        self._call = call

    async def whole(self, head: Head, data: bytes) -> None:
        edit = completed if head.status < 400 else partial(_as_error, head.status)
        await self.onward.whole(head, self._call.chunk(data).edited(edit))

    async def event(self, data: bytes) -> None:
        is_token = data.startswith(b"event: content_block_delta")
        await self.onward.event(data if is_token else self._call.chunk(data).edited(completed))


def _as_error(status: int, reply: Body) -> Body:
    """Some servers word it as for OpenAI's APIs."""
    if reply.get("type") == "error":
        return reply
    return Anthropic().error_body(error_told_by(reply, status))


class _Count(Sink):
    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward)
        self._call = call

    async def whole(self, head: Head, data: bytes) -> None:
        if "input_tokens" not in (chunk := self._call.chunk(data)).json:
            raise error_told_by(chunk.json, head.status)
        await self.onward.whole(head, data)
