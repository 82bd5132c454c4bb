"""Messages are refused, dropped or moved, such as a cut call or a late system message.

Finds out what the template renders, and gives it the rest in a form that it takes. A late system
message stays in its place, so that the turns before it stay cached.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, Request, current_exchange
from fixserve.protocol.openai import Chat, tool_call
from fixserve.protocol.paths import Body, objects_in
from fixserve.protocol.translation import KEEPS_TOOLS, PREFILL, SHOWN_IN_THE_HISTORY
from fixserve_patches.mlx.tokenizer_state import tokenizer_state
from fixserve_patches.mlx_vlm.adapter import generation, server, upstream
from fixserve_patches.mlx_vlm.state import request_state
from fixserve_patches.shared.history import content, prefill, reasoning
from fixserve_patches.shared.history.content import Message
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import Template
from fixserve_patches.shared.history.tools import fitted_tools, listed_tools

FIX = ModuleFix(__name__, serving=True, affects=upstream.STAGED)

# The server moves all instructions to the top. A late one gets past that as a user's with a name.
_DISGUISE = "fixserve:"
# The options of `apply_chat_template` that add media, with the values that add none.
_NO_MEDIA = {"num_images": 0, "num_audios": 0, "video": None}


@FIX.at(server.handing_over)
def _protect_history(request: Request) -> Body | None:
    """Rewrite the parts of a history that the server would lose before the template sees them."""
    body = request.body
    name = "input" if "input" in body else "messages"
    history = body.get(name)
    if isinstance(request.dialect, Chat) and content.is_well_formed(history):
        whole = (reasoning.with_usual_field(content.with_whole_arguments(m)) for m in body[name])
        plain = [content.with_plain_parts(message) for message in whole]
        messages = list(content.with_images_from_the_user(plain))
    elif name == "input" and isinstance(history, list):
        if not all(isinstance(item, dict) for item in history):
            return None
        messages = list(_as_turns(history))
    else:
        return None
    return {**body, name: list(_disguised(messages))}


def _as_turns(items: list[Body]) -> Iterator[Body]:
    """Join the assistant's reasoning, text and tool calls in a Responses input into messages.

    The server would make a turn of each call, and drop the reasoning. It reads both in a message.
    """
    turn: dict[str, Any] = {}
    for item in items:
        kind = item.get("type", "message")
        is_text = kind == "message" and item.get("role") == "assistant"
        is_of_the_assistant = is_text or kind in ("reasoning", "function_call")
        # Once a turn has text or a call, only further calls belong to it.
        has_answered = "content" in turn or "tool_calls" in turn
        continues_turn = is_of_the_assistant and (kind == "function_call" or not has_answered)
        if turn and not continues_turn:
            yield _as_message(turn)
            turn = {}
        if not is_of_the_assistant:
            yield item
        elif is_text:
            turn.update(item)
        elif kind == "reasoning":
            if reasoning := _text_of(item):
                turn["reasoning_content"] = reasoning
        else:
            turn["tool_calls"] = turn.get("tool_calls") or []
            turn["tool_calls"].append(_as_tool_call(item))
    if turn:
        yield _as_message(turn)


def _as_message(turn: Body) -> Body:
    return {"type": "message", "role": "assistant", "content": "", **turn}


def _text_of(item: Body) -> str:
    return "".join(str(part.get("text", "")) for part in objects_in(item.get("content")))


def _as_tool_call(item: Body) -> Body:
    name = "__".join(filter(None, (item.get("namespace"), item.get("name"))))
    arguments = content.as_text(content.whole_arguments(item.get("arguments")))
    return tool_call(item.get("call_id", ""), name, arguments)


def _disguised(messages: list[Message]) -> Iterator[Message]:
    """Turn each instruction that follows another kind of message into a user's message."""
    has_begun = False
    for message in messages:
        role = message.get("role")
        if role not in content.INSTRUCTIONS:
            has_begun = True
            yield message
        elif has_begun:
            yield {**message, "role": "user", "name": f"{_DISGUISE}{role}"}
        else:
            yield message


def _undisguised(message: Message) -> Message:
    """Give a disguised instruction its own role again."""
    name = str(message.get("name"))
    if not name.startswith(_DISGUISE):
        return message
    return content.without(message, "name") | {"role": name.removeprefix(_DISGUISE)}


@FIX.around(server.rendering)
def _fit_to_template(
    proceed: Proceed[object], /, processor: object, prompt: Any, **options: Any
) -> object:
    """Give the chat template the history in a form that it renders whole."""
    exchange = current_exchange()
    if exchange is None or not content.is_well_formed(prompt):
        return proceed()
    given = [_undisguised(message) for message in prompt]
    if request_state(exchange).is_model_blind and options.get("num_images"):
        # A user's own image has been refused. The server has moved a tool's into a user's turn.
        given = content.without_images(given, ("user", "tool"))
        proceed = partial(proceed, num_images=0)
    no_media = {name: value for name, value in _NO_MEDIA.items() if name in options}

    def render(messages: list[Message], tools: list[Body] | None) -> str | None:
        try:
            text = proceed(prompt=messages, tools=tools, **no_media)
        except Exception:
            return None
        return text if isinstance(text, str) else None

    body = exchange.request.body
    # The server hides the tools of a request that may call none.
    offered = body.get("tools") if body.get(KEEPS_TOOLS) else options.get("tools")
    has_tools = bool(offered)
    findings = tokenizer_state(processor).template_findings[has_tools]
    template = Template(render, findings, has_tools)
    has_prefill = body.get(PREFILL)
    messages = fitted(prefill.with_end_marked(given) if has_prefill else given, template)
    changes: dict[str, object] = {"prompt": messages}
    if messages is not given:
        FIX.record("repaired", "fitted a history to the template")
    listed = listed_tools(offered, body.get(SHOWN_IN_THE_HISTORY))
    tools = fitted_tools(listed, template)
    if tools is not listed:
        FIX.record("repaired", "fitted a tool to the template")
    if tools is not options.get("tools"):
        changes["tools"] = tools
    text = proceed(**changes)
    return prefill.cut_at_the_end(text) if has_prefill and isinstance(text, str) else text


@FIX.before(generation.preparing_inputs)
def _leave_out_images() -> Changes:
    """Give a model that cannot see no images. The history has a note in the place of each."""
    exchange = current_exchange()
    return {"images": None} if exchange and request_state(exchange).is_model_blind else None
