"""The layer of `schema-check`."""

from functools import partial

from fixserve.gateway.backend import Call, Layer, Relay, Sink
from fixserve.protocol.paths import at
from fixserve_patches.gateway.checked_reply import CheckedReply, Checks
from fixserve_patches.shared.grammar.validation import check_all
from fixserve_patches.shared.tool_calls.options import tool_options_of


class SchemaCheck(Layer):
    """Checks every keyword, since each server's grammars leave out different ones in silence."""

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        tool_options = tool_options_of(call.body)
        checks: Checks = {
            name: partial(check_all, tool_options.tools[name]) for name in tool_options.strict
        }
        for tool, path in call.dialect.schemas(call.body):
            if tool is None and isinstance(schema := at(call.body, path), dict):
                checks[None] = partial(check_all, schema)
        if not (checks and call.dialect.limit_names):
            return await onward(call, sink)
        await onward(call, checked := CheckedReply(sink, call, checks, self.fix_id))
        return await checked.finish()
