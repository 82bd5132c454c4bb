"""Asks the server's template about small histories, and fits a request's to the answers."""

import json
from functools import partial
from weakref import WeakKeyDictionary

from fixserve import ApiError, record
from fixserve.gateway.backend import Call, ChildClient, Layer, Relay, Sink, off_loop
from fixserve.gateway.bodies import whole_body, with_whole_body
from fixserve.protocol.dialect import Dialect
from fixserve_patches.llama_server.adapter.instance import Instance, forget_instance, instance_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.shared.history import content
from fixserve_patches.shared.history.content import Message
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import Findings, Template

_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
_MAX_FAILURES = 8
# What the template has made of each question, or None where it refused.
_Prompts = dict[str, str | None]


class _NotAskedYetError(Exception):
    """Leaves the fitting, which cannot wait for the server. It starts over with the answer."""


class ChatHistory(Layer):
    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        # A router may load a model anew with another template, so this is kept for each run.
        self._known: WeakKeyDictionary[Instance, dict[object, Findings]] = WeakKeyDictionary()

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        route = call.route.removesuffix("/count_tokens").removesuffix("/input_tokens")
        dialect = self.backend.dialect(route.replace("/apply-template", "/chat/completions"))
        if dialect.is_chat:
            call = await self._with_fitted_history(call, dialect)
        await onward(call, sink)

    async def _with_fitted_history(self, call: Call, dialect: Dialect) -> Call:
        body = await whole_body(call)
        try:
            chat = dialect.as_chat(body)
        except _MALFORMED:  # the server will say how
            return call
        given = chat.get("messages")
        if not content.is_well_formed(given) or not given:
            return call
        messages = await self._fitted(call, dialect, given, has_tools=bool(chat.get("tools")))
        if messages == given:
            return call
        record(self.fix_id, "repaired", "fitted a history to the template")
        return await with_whole_body(call, dialect.with_messages(body, messages))

    async def _fitted(
        self, call: Call, dialect: Dialect, given: list[Message], *, has_tools: bool
    ) -> list[Message]:
        failures = 0
        # Only the findings last. The prompts include this history's outline, and would pile up.
        prompts: _Prompts = {}
        while failures < _MAX_FAILURES:
            instance = await instance_of(self.link, call)
            if instance.has_no_model:  # the router will say so
                return given
            of_instance = self._known.setdefault(instance, {})
            findings = of_instance.setdefault((dialect, has_tools), Findings())
            template = Template(partial(_render, dialect, prompts), findings, has_tools)
            messages = given
            if not instance.setup.sees_images:
                messages = content.without_images(given, ["tool"])
            try:
                return await off_loop(bool(call.bulk), fitted, messages, template)
            except _NotAskedYetError as error:
                question = error.args[0]
            reader = Reader(self.link, call, blame=False)
            prompt = await reader.render(json.loads(question))
            if reader.is_reliable:
                prompts[question] = prompt
            else:
                failures += 1
                prompts.clear()
                forget_instance(call)
        message = "The server did not answer questions about its chat template. Try again shortly."
        raise ApiError(message, status=503, code="server_unavailable")


def _render(
    dialect: Dialect, prompts: _Prompts, messages: list[Message], tools: object
) -> str | None:
    try:  # as the history would arrive on this route
        chat = dialect.as_chat(dialect.with_messages({}, messages))
    except _MALFORMED:
        return None
    question = json.dumps({"messages": chat["messages"], "tools": tools or []})
    if question not in prompts:
        raise _NotAskedYetError(question)
    return prompts[question]
