"""Asks the server's template about small histories, and fits a request's to the answers."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.bodies import off_loop, whole_body, with_whole_body
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.translation import SHOWN_IN_THE_HISTORY
from fixserve_patches.gateway.chats import parsed_chat
from fixserve_patches.llama_server.adapter.dialects import renders_a_chat
from fixserve_patches.llama_server.adapter.instance import forget_instance, instance_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.template import (
    takes_tools_as_a_variable,
    unanswered,
    with_tools_to_show,
)
from fixserve_patches.shared.history import content, media
from fixserve_patches.shared.history.content import Message
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import Findings, Template
from fixserve_patches.shared.history.tools import fitted_tools, listed_tools

_MAX_FAILURES = 8
# This holds what the template has made of each question, or None where it refused.
_Prompts = dict[str, str | None]


@dataclass
class _TemplateFindings:
    """Holds what is known of one model's template, with tools and without."""

    by_has_tools: dict[bool, Findings] = field(default_factory=lambda: defaultdict(Findings))


class _NotAskedYetError(Exception):
    """Leaves the fitting, which cannot wait for the server. It starts over with the answer."""


class ListedTools(Layer):
    """Keeps the tools that the history describes out of the template's list.

    It comes after all steps that edit a tool, so that the others are shown as they were before.
    """

    place = Place.AFTER_REQUEST

    def applies_to(self, request: GatewayRequest) -> bool:
        return renders_a_chat(request.route) and bool(
            parsed_chat(request).get(SHOWN_IN_THE_HISTORY)
        )

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        if await takes_tools_as_a_variable(self.child, request):
            body = await whole_body(request)
            listed = listed_tools(body.get("tools"), body[SHOWN_IN_THE_HISTORY])
            request = request.with_fields(chat_template_kwargs=with_tools_to_show(body, listed))
        async for chunk in call_next(request):
            yield chunk


class ChatHistory(Layer):
    """Gives the server each message in a form that its template renders."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return renders_a_chat(request.route)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        async for chunk in call_next(await self._with_fitted_history(request)):
            yield chunk

    async def _with_fitted_history(self, request: GatewayRequest) -> GatewayRequest:
        body = await whole_body(request)
        given = body.get("messages")
        if not content.is_well_formed(given) or not given:  # the server will say what is wrong
            return request
        messages, tools = await self._fitted(request, given, body.get("tools"))
        changes: dict[str, object] = {}
        if messages != given:
            record(self.fix_id, "repaired", "fitted a history to the template")
            changes["messages"] = messages
        if tools is not body.get("tools"):
            record(self.fix_id, "repaired", "fitted a tool to the template")
            changes["tools"] = tools
        return await with_whole_body(request, {**body, **changes}) if changes else request

    async def _fitted(
        self, request: GatewayRequest, given: list[Message], tools: Any
    ) -> tuple[list[Message], Any]:
        """Return the history and the tools, each in a form that the template takes."""
        has_tools = bool(tools)
        failures = 0
        # Only the findings last. The prompts include this history's outline, and would pile up.
        prompts: _Prompts = {}
        while failures < _MAX_FAILURES:
            instance = await instance_of(self.child, request)
            if instance.has_no_model:  # the router will say so
                return given, tools
            findings = instance.state.get(_TemplateFindings).by_has_tools[has_tools]
            template = Template(partial(_render, prompts), findings, has_tools)
            messages = given
            if "tool_reference" not in instance.setup.chat_template:
                messages = [content.with_references_as_text(message) for message in messages]
            if not instance.setup.sees_images:
                messages = content.without_images(messages, ["tool"])
                self._refuse_images(messages)
            try:
                fitting = fitted_tools(tools, template)
                return await off_loop(bool(request.bulk), fitted, messages, template), fitting
            except _NotAskedYetError as error:
                question = error.args[0]
            reader = Reader(self.child, request, blame=False)
            prompt = await reader.render(json.loads(question))
            if reader.is_reliable:
                prompts[question] = prompt
            else:
                failures += 1
                prompts.clear()
                forget_instance(request)
        raise unanswered()

    def _refuse_images(self, messages: list[Message]) -> None:
        """Refuse an image with 400. The server answers 500, on which clients try again."""
        if any(media.kind_of(part) == media.IMAGE for _, part in media.media_in(messages)):
            why = "this model cannot see. Remove it, or start the server with --mmproj"
            raise media.unreadable(self.fix_id, media.IMAGE, why)


def _render(prompts: _Prompts, messages: list[Message], tools: object) -> str | None:
    # With no call allowed the server builds no grammar, which some schemas would make it abort.
    chat = {"messages": messages, "tools": tools or [], "tool_choice": "none"}
    if messages[-1]["role"] == "assistant":  # older builds refuse a prefill beside thinking
        chat["chat_template_kwargs"] = {"enable_thinking": False}
    question = json.dumps(chat)
    if question not in prompts:
        raise _NotAskedYetError(question)
    return prompts[question]
