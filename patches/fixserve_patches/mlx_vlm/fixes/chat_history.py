"""Messages are refused, dropped or moved, such as a cut call or a late system message.

Finds out what the template renders, and gives it the rest in a form that it takes. A late system
message stays in its place, so that the turns before it stay cached.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, Request, attached, current_exchange
from fixserve.protocol.openai import Chat, tool_call
from fixserve.protocol.paths import Body, objects_in
from fixserve_patches.mlx_vlm.adapter import generation, senses, server, upstream
from fixserve_patches.shared.history import content
from fixserve_patches.shared.history.content import Message
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import Findings, Template

FIX = ModuleFix(__name__, serving=True, affects=upstream.STAGED)

# The server moves all instructions to the top. A late one gets past that as a user's with a name.
_DISGUISE = "fixserve:"
_SAID = {"content", "tool_calls"}
_OF_MEDIA = ("num_images", "num_audios", "video")


@FIX.at(server.handing_over)
def _keep_from_the_server(request: Request) -> Body | None:
    """What it would lose before the template sees it."""
    body, name = request.body, "input" if "input" in request.body else "messages"
    if isinstance(request.dialect, Chat) and content.is_well_formed(body.get(name)):
        plain = map(content.with_plain_parts, map(content.with_whole_arguments, body[name]))
        return {**body, name: [*_disguised([*content.with_images_from_the_user([*plain])])]}
    if name == "input" and isinstance(items := body[name], list):
        is_readable = all(isinstance(item, dict) for item in items)
        return {**body, name: [*_disguised([*_as_turns(items)])]} if is_readable else None
    return None


def _as_turns(items: list[Body]) -> Iterator[Body]:
    """The server makes a turn of each call, and drops reasoning. It reads both in a message."""
    turn: dict[str, Any] = {}
    for item in items:
        kind = item.get("type", "message")
        is_text = kind == "message" and item.get("role") == "assistant"
        is_part = is_text or kind in ("reasoning", "function_call")
        if turn and (not is_part or (kind != "function_call" and turn.keys() & _SAID)):
            yield {"type": "message", "role": "assistant", "content": "", **turn}
            turn = {}
        if not is_part:
            yield item
        elif is_text:
            turn |= item
        elif kind == "reasoning":
            texts = (str(part.get("text", "")) for part in objects_in(item.get("content")))
            turn |= {"reasoning_content": text} if (text := "".join(texts)) else {}
        else:
            name = "__".join(filter(None, (item.get("namespace"), item.get("name"))))
            arguments = content.as_text(content.whole_arguments(item.get("arguments")))
            turn["tool_calls"] = turn.get("tool_calls") or []
            turn["tool_calls"].append(tool_call(item.get("call_id", ""), name, arguments))
    if turn:
        yield {"type": "message", "role": "assistant", "content": "", **turn}


def _disguised(messages: list[Message]) -> Iterator[Message]:
    has_begun = False
    for message in messages:
        is_instruction = (role := message.get("role")) in content.INSTRUCTIONS
        has_begun |= not is_instruction
        is_late = has_begun and is_instruction
        yield {**message, "role": "user", "name": f"{_DISGUISE}{role}"} if is_late else message


def _unmasked(message: Message) -> Message:
    name = str(message.get("name"))
    if not name.startswith(_DISGUISE):
        return message
    return content.without(message, "name") | {"role": name.removeprefix(_DISGUISE)}


@FIX.around(upstream.PROMPTS.function("apply_chat_template", "processor config prompt"))
def _apply(proceed: Proceed[object], /, processor: object, prompt: Any, **options: Any) -> object:
    def render(messages: list[Message], tools: list[Body] | None) -> str | None:
        no_media = {name: None if name == "video" else 0 for name in _OF_MEDIA if name in options}
        try:
            text = proceed(prompt=messages, tools=tools, **no_media)
        except Exception:
            return None
        return text if isinstance(text, str) else None

    if (exchange := current_exchange()) is None or not content.is_well_formed(prompt):
        return proceed()
    has_tools, given = bool(options.get("tools")), [*map(_unmasked, prompt)]
    if senses.is_for_a_blind_model(exchange) and options.get("num_images"):
        # A user's own image has been refused. The server has moved a tool's into a user's turn.
        given = content.without_images(given, ("user", "tool"))
        proceed = partial(proceed, num_images=0)
    findings = attached(processor, f"findings_{has_tools}", Findings)
    if (messages := fitted(given, Template(render, findings, has_tools))) is not given:
        FIX.record("repaired", "fitted a history to the template")
    return proceed(prompt=messages)


@FIX.before(generation.preparing_inputs)
def _leave_out_noted_images() -> Changes:
    exchange = current_exchange()
    return {"images": None} if exchange and senses.is_for_a_blind_model(exchange) else None
