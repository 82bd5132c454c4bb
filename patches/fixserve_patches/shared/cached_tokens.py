"""A reply hook that tells the client how much of its prompt was cached."""

from collections.abc import Iterator

from fixserve import Chunk, Exchange, ReplyEditor
from fixserve.protocol.openai import usage_object, wants_usage
from fixserve.protocol.paths import Body


def report_cached_tokens(exchange: Exchange) -> ReplyEditor | None:
    request = exchange.request
    if request.streams and not wants_usage(request.body):
        return None
    return _CachedTokens(exchange)


class _CachedTokens(ReplyEditor):
    """Adds `cached_tokens` to the usage, and a chunk of usage to a stream that lacks one."""

    def __init__(self, exchange: Exchange) -> None:
        self._usage = exchange.usage
        self._last: Chunk | None = None

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        if chunk.usage:
            chunk = chunk.edited(self._with_details)
        elif chunk.is_done and self._last and not self._last.usage and self._usage.prompt:
            usage_fields = {"choices": [], "usage": usage_object(self._usage)}
            yield self._last.edited(lambda payload: {**payload, **usage_fields})
        if chunk.startswith(b"data: {"):
            self._last = chunk
        yield chunk

    def _with_details(self, reply: Body) -> Body:
        details = {"prompt_tokens_details": {"cached_tokens": self._usage.cached or 0}}
        return {**reply, "usage": reply["usage"] | details}
