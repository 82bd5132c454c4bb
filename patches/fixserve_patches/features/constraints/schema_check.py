"""The layer of `schema-check`."""

from contextlib import suppress
from functools import partial

from fixserve.gateway.backend import Call, Layer, Relay, Sink, off_loop
from fixserve.protocol.paths import at
from fixserve_patches.features.constraints.relaxing import SchemaError, relaxed
from fixserve_patches.features.grammar.checked_reply import CheckedReply, Checks
from fixserve_patches.features.grammar.validation import misfit
from fixserve_patches.features.tool_calls.wishes import wishes_of


class SchemaCheck(Layer):
    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        wishes = wishes_of(call.body)
        checks: Checks = {name: partial(misfit, wishes.tools[name], None) for name in wishes.strict}
        for tool, path in call.dialect.schemas(call.body):
            if tool is None and isinstance(schema := at(call.body, path), dict):
                with suppress(SchemaError):  # the server will say so
                    if keywords := (await off_loop(True, relaxed, schema)).keywords:
                        checks[None] = partial(misfit, schema, sorted(keywords))
        if not (checks and call.dialect.limit_names):
            return await onward(call, sink)
        await onward(call, checked := CheckedReply(sink, call, checks, self.fix_id))
        return await checked.finish()
