"""Runs the request hooks and the reply hooks of fixes, as one step of the gateway."""

from collections.abc import AsyncIterator

from fixserve.gateway.bodies import off_loop
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext, Step
from fixserve.protocol.chunk import Chunk
from fixserve.serving.pipeline import Exchange, Pipeline, ServerFacts


class Hooks(Step):
    """Passes a request through the request hooks, and a successful reply through the editors."""

    def __init__(self, pipeline: Pipeline, facts: ServerFacts) -> None:
        self._pipeline = pipeline
        self._facts = facts

    def applies_to(self, request: GatewayRequest) -> bool:
        return bool(self._pipeline.request_hooks or self._pipeline.reply_hooks)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        exchange = Exchange(self._pipeline, request.for_hooks())
        if not request.is_upload:
            exchange.check(self._facts)
            if exchange.request.body != request.body:
                request = request.with_body(exchange.request.body)
        is_wanted = exchange.wants_reply()
        edits_events = False
        async for chunk in call_next(request):
            if edits_events:
                for edited in exchange.edit([chunk]):
                    yield request.chunk(edited)
            elif not (is_wanted and chunk.head and chunk.status == 200):
                yield chunk
            elif chunk.is_whole:
                pieces = await off_loop(chunk.is_large, exchange.edit, [chunk])
                yield request.chunk(pieces[0] if len(pieces) == 1 else b"".join(pieces), chunk.head)
            else:
                edits_events = chunk.head.has_events
                yield chunk
        if edits_events:
            for held in exchange.edit([], last=True):
                yield request.chunk(held)
