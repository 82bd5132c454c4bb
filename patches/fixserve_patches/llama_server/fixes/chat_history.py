"""Asks the server's template about small histories, and fits a request's to the answers."""

import json
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from fixserve import record
from fixserve.gateway.backend import Call, Child, ChildClient, Layer, Relay, Sink, off_loop
from fixserve.gateway.bodies import whole_body, with_whole_body
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.paths import Body
from fixserve.protocol.sse import json_object
from fixserve_patches.features.history import content
from fixserve_patches.features.history.content import Message
from fixserve_patches.features.history.fitting import fitted
from fixserve_patches.features.history.template import Findings, Template
from fixserve_patches.llama_server.adapter.instance import setup_of

_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
_MAX_MODELS = 64


class _NotAskedYetError(Exception):
    """Leaves the fitting, which cannot wait for the server. It starts over with the answer."""


@dataclass
class _Known:
    findings: Findings = field(default_factory=Findings)
    prompts: dict[str, str | None] = field(default_factory=dict)


class ChatHistory(Layer):
    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        self._known: WeakKeyDictionary[Child, dict[object, _Known]] = WeakKeyDictionary()

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        route = call.route.removesuffix("/count_tokens").removesuffix("/input_tokens")
        dialect = self.backend.dialect(route.replace("/apply-template", "/chat/completions"))
        # Only agents' APIs are worth the parsing of a very large body.
        if dialect.is_chat and (dialect.names_events or not call.bulk):
            body = await whole_body(call)
            if (messages := await self._fitted(call, dialect, body)) is not None:
                record(self.fix_id, "repaired", "fitted a history to the template")
                call = await with_whole_body(call, dialect.with_messages(body, messages))
        await onward(call, sink)

    async def _fitted(self, call: Call, dialect: Dialect, body: Body) -> list[Message] | None:
        try:
            chat = dialect.as_chat(body)
        except _MALFORMED:  # the server will say how
            return None
        if not content.is_well_formed(given := chat.get("messages")) or not given:
            return None
        setup, has_tools = await setup_of(self.link, call), bool(chat.get("tools"))
        is_blind = not setup.sees_images and bool(setup.context or not setup.is_router)
        messages = content.without_images(given, ["tool"]) if is_blind else given
        model = {"model": str(body.get("model"))} if setup.is_router else {}
        known = await self._known_of((dialect, has_tools, *model.values()))
        # Only the findings last. The prompts include this history's outline, and would pile up.
        known = _Known(known.findings)
        template = Template(partial(_render, dialect, known, model), known.findings, has_tools)
        while True:
            try:
                messages = await off_loop(bool(call.bulk), fitted, messages, template)
                return None if messages == given else messages
            except _NotAskedYetError as question:
                if not await self._ask(call, question.args[0], known):
                    return None

    async def _known_of(self, key: object) -> _Known:
        of_child = self._known.setdefault(await self.link.supervisor.ready(), {})
        if key not in of_child and len(of_child) >= _MAX_MODELS:
            of_child.clear()
        return of_child.setdefault(key, _Known())

    async def _ask(self, call: Call, question: str, known: _Known) -> bool:
        """False if the answer says nothing about the template."""
        status, answer = await self.link.probe(
            "/apply-template", call.headers, json.loads(question)
        )
        if status in (200, 400, 500):
            known.prompts[question] = json_object(answer).get("prompt")
        return question in known.prompts


def _render(
    dialect: Dialect, known: _Known, model: Body, messages: list[Message], tools: object
) -> str | None:
    try:  # as the history would arrive on this route
        chat = dialect.as_chat(dialect.with_messages({}, messages))
    except _MALFORMED:
        return None
    question = json.dumps({**model, "messages": chat["messages"], "tools": tools or []})
    if question not in known.prompts:
        raise _NotAskedYetError(question)
    return known.prompts[question]
