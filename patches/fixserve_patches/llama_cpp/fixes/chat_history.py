"""Messages are refused or dropped, such as `developer`, a late system message or a tool call.

Finds out what the template renders, and gives it the rest in a form that it takes. An image or a
sound that the model would never get is refused, but a note stands for an image from a tool.
"""

from functools import partial

from fixserve import Changes, ModuleFix, Request, attached, current_exchange
from fixserve.protocol.paths import Body
from fixserve_patches.llama_cpp.adapter import http, upstream
from fixserve_patches.llama_cpp.adapter.template import (
    TEMPLATE,
    is_upstreams_handler,
    reads_only_text,
    render,
)
from fixserve_patches.shared.history import content, media
from fixserve_patches.shared.history.content import Message
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import Findings, Template

FIX = ModuleFix(__name__, serving=True, seams=TEMPLATE)

_ROLES = (*content.INSTRUCTIONS, "user", "assistant", "tool", "function")
_FIELDS = ("role", "content", "tool_calls", "tool_call_id", "function_call", "reasoning_content")


def _history_of(request: Request) -> list[Message] | None:
    messages = request.body.get("messages")
    is_plain = request.is_chat and messages and content.is_well_formed(messages)
    return messages if is_plain and all(m["role"] in _ROLES for m in messages or ()) else None


@FIX.at(http.handing_over)
def _past_validation(request: Request) -> Body | None:
    """The server's types know neither `developer` nor reasoning."""
    return {**request.body, "messages": []} if _history_of(request) else None


def _as_validated(message: Message) -> Message:
    names = (*_FIELDS, "name") if message["role"] == "function" else _FIELDS
    return {n: v for n, v in message.items() if n in names and (v is not None or n == "content")}


def _check_media(llama: upstream.Llama, messages: list[Message]) -> None:
    """Upstream's handlers read a user's `image_url`, and pass over all other media."""
    for role, part in media.media_in(messages):
        kind = media.kind_of(part)
        if llama.chat_handler is not None and not is_upstreams_handler(llama):
            return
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
    exchange = current_exchange()
    if not (history := exchange and _history_of(exchange.request)):
        return None
    messages = given = [*map(_as_validated, history)]
    if reads_only_text(llama):
        messages = content.without_images(messages, ("tool", "function"))
    else:
        messages = [*content.with_images_from_the_user(messages)]
    _check_media(llama, messages)
    findings = attached(llama, f"findings_{bool(tools)}", Findings)
    template = Template(partial(render, llama), findings, bool(tools))
    if template.takes("user"):
        messages = fitted(messages, template)
    else:  # a format that cannot be asked is older than that role
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    if messages != given:
        FIX.record("repaired", "fitted a history to the template")
    return {"messages": messages}
