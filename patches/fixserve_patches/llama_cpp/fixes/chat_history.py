"""Messages are refused or dropped, such as `developer`, a late system message or a tool call.

Finds out what the template renders, and gives it the rest in a form that it takes. An image or a
sound that the model would never get is refused, but a note stands for an image from a tool.
"""

from functools import partial
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, Request, current_exchange
from fixserve.protocol.paths import Body
from fixserve.protocol.translation import PREFILL, SHOWN_IN_THE_HISTORY
from fixserve_patches.llama_cpp.adapter import http, upstream
from fixserve_patches.llama_cpp.adapter.template import (
    TEMPLATE,
    formatting,
    is_upstreams_handler,
    reads_only_text,
    render,
    trial_variables,
    with_variables,
)
from fixserve_patches.llama_cpp.state import current_request, loaded_model_of
from fixserve_patches.shared.history import content, media, prefill, reasoning
from fixserve_patches.shared.history.content import Message
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import Template
from fixserve_patches.shared.history.tools import fitted_tools, listed_tools

FIX = ModuleFix(__name__, serving=True, seams=TEMPLATE)

_ROLES = (*content.INSTRUCTIONS, "user", "assistant", "tool", "function")
_FIELDS = ("role", "content", "tool_calls", "tool_call_id", "function_call", "reasoning_content")


def _history_of(request: Request) -> list[Message] | None:
    """Return a chat's messages, or None if they are for the server's own validation to judge."""
    messages: Any = request.body.get("messages")
    if not (request.is_chat and messages and content.is_well_formed(messages)):
        return None
    has_known_roles = all(message["role"] in _ROLES for message in messages)
    return messages if has_known_roles else None


@FIX.at(http.handing_over)
def _past_validation(request: Request) -> Body | None:
    """Hide the history from the server's types, which know neither `developer` nor reasoning."""
    state = current_request()
    history = _history_of(request)
    if state is None or history is None:
        return None
    state.history = history
    return {**request.body, "messages": []}


def _as_validated(message: Message) -> Message:
    """Return a message with only the fields that the server's types would have kept."""
    known = (*_FIELDS, "name") if message["role"] == "function" else _FIELDS
    return {
        name: value
        for name, value in message.items()
        if name in known and (value is not None or name == "content")
    }


def _check_media(llama: upstream.Llama, messages: list[Message]) -> None:
    """Refuse what the model would never get. Upstream's handlers read only a user's `image_url`."""
    if llama.chat_handler is not None and not is_upstreams_handler(llama):
        return
    for role, part in media.media_in(messages):
        kind = media.kind_of(part)
        if kind != media.IMAGE:
            why = "llama-cpp-python cannot read that. Remove it, or use llama-server"
        elif reads_only_text(llama):
            why = "this model cannot see. Remove it, or set --clip_model_path and --chat_format"
        elif role != "user" or part["type"] != "image_url":
            why = "llama-cpp-python reads one only as an `image_url` of the user's. Send it as that"
        else:
            continue
        raise media.unreadable(FIX.id, kind, why)


@FIX.before(upstream.chatting)
def _chat(llama: upstream.Llama, /, tools: object = None) -> Changes:
    state = current_request()
    if state is None or state.history is None:
        return None
    given = [_as_validated(reasoning.with_usual_field(message)) for message in state.history]
    if reads_only_text(llama):
        messages = content.without_images(given, ("tool", "function"))
    else:
        messages = list(content.with_images_from_the_user(given))
    _check_media(llama, messages)
    findings = loaded_model_of(llama).template_findings[bool(tools)]
    template = Template(partial(render, llama), findings, bool(tools))
    if template.takes("user"):
        exchange = current_exchange()
        if exchange and exchange.request.body.get(PREFILL):
            messages = prefill.with_end_marked(messages)
        messages = fitted(messages, template)
        listed = listed_tools(tools, exchange and exchange.request.body.get(SHOWN_IN_THE_HISTORY))
        if (fitting := fitted_tools(listed, template)) is not tools:
            FIX.record("repaired", "fitted a tool to the template")
            state.tools_for_template = fitting
    else:  # a format that cannot be rendered on trial is older than the role `developer`
        messages = [_developer_as_system(message) for message in messages]
    if messages != given:
        FIX.record("repaired", "fitted a history to the template")
    return {"messages": messages}


@FIX.around(formatting)
def _print_fitted_tools(proceed: Proceed[object], formatter: object, /) -> object:
    """Change the tools for the template alone. The server makes a grammar of their schemas."""
    state = current_request()
    if state is None or state.tools_for_template is None or trial_variables.get() is not None:
        return proceed()
    with with_variables(formatter, {"tools": state.tools_for_template}):
        return proceed()


@FIX.before(upstream.tokenizing)
def _end_with_the_prefill(text: bytes) -> Changes:
    before, found, _ = text.rpartition(prefill.END.encode())
    exchange = current_exchange()
    return {"text": before} if found and exchange and exchange.request.body.get(PREFILL) else None


def _developer_as_system(message: Message) -> Message:
    return {**message, "role": "system"} if message["role"] == "developer" else message
