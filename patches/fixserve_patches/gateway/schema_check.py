"""The layer of `schema-check`."""

from collections.abc import AsyncIterator
from functools import partial

from fixserve import Chunk
from fixserve.gateway.backend import Layer
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import at
from fixserve_patches.gateway.checked_reply import CheckedEnding, Checks
from fixserve_patches.gateway.endings import with_ending
from fixserve_patches.shared.grammar.validation import check_all
from fixserve_patches.shared.tool_calls.options import tool_options_of


class SchemaCheck(Layer):
    """Checks every keyword, since each server's grammars leave out different ones in silence."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return bool(request.dialect.limit_names and _checks_for(request))

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        ending = CheckedEnding(_checks_for(request), self.fix_id)
        async for chunk in with_ending(call_next(request), ending):
            yield chunk


def _checks_for(request: GatewayRequest) -> Checks:
    options = tool_options_of(request.body)
    checks: Checks = {name: partial(check_all, options.tools[name]) for name in options.strict}
    for tool, path in request.dialect.schemas(request.body):
        if tool is None and isinstance(schema := at(request.body, path), dict):
            checks[None] = partial(check_all, schema)
    return checks
