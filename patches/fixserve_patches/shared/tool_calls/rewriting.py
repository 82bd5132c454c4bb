"""Writes the rest of a server's reply anew, with its own ids, counts and last events."""

from collections.abc import Iterator, Sequence

from fixserve import Chunk
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.events import Reasoning, Text, ToolCall, Usage
from fixserve.protocol.paths import Body, at, replaced
from fixserve_patches.gateway.apis.messages_reply import MessageWriter
from fixserve_patches.gateway.apis.responses_reply import OutputWriter
from fixserve_patches.gateway.apis.writer import Writer
from fixserve_patches.shared.history.content import without
from fixserve_patches.shared.tool_calls.chat_editor import ChatFields

Said = Text | Reasoning | ToolCall
OPENINGS = ("content_block_start", "response.output_item.added", "response.content_part.added")
_ENDINGS = ("message_delta", "message_stop", "response.completed", "response.incomplete")
_SAYING = ("content", "reasoning_content", "tool_calls", "function_call")


def rewritten(
    passed: Sequence[Chunk], held: Sequence[Chunk], pieces: Sequence[Said], reason: str
) -> Iterator[bytes]:
    """The client has the events that `passed`. `pieces` take the place of what `held` says."""
    dialect = held[0].dialect
    if not dialect.names_events:
        yield from _chat(held, pieces, reason)
        return
    names = (at(c.json, ("item", "id")) for c in passed if c.json.get("type") == OPENINGS[1])
    writer: Writer = MessageWriter("") if isinstance(dialect, Anthropic) else OutputWriter(names)
    said = (e for chunk in passed for e in chunk.content if isinstance(e, (Text, Reasoning)))
    # The server may still have blocks open that this writer closes as it catches up.
    closed = {_closing(chunk.json) for chunk in passed} | {None}
    events = [e for piece in said for e in writer.write(piece) if _closing(e) not in closed]
    events += (event for piece in pieces for event in writer.write(piece))
    events += (e for e in writer.end(reason, None, Usage()) if e["type"] not in _ENDINGS)
    if not held[0].is_whole:
        yield from map(dialect.encode, events)
    for chunk in (c for c in held if c.is_whole or c.json.get("type") in _ENDINGS):
        yield chunk.edited(lambda reply: _ending(reply, writer.whole()))


def _closing(event: Body) -> tuple[object, ...] | None:
    kind = str(at(event, ("delta", "type")) or event.get("type"))
    if kind in ("content_block_stop", "signature_delta") or kind.endswith(".done"):
        return kind, event.get("index"), event.get("item_id") or at(event, ("item", "id"))
    return None


def _ending(reply: Body, own: Body) -> Body:
    if "response" in reply:
        ending = _ending(reply["response"], own)
        return {**reply, "type": f"response.{ending['status']}", "response": ending}
    if "delta" in reply:
        return {**reply, "delta": _ending(reply["delta"], own)}
    if "output" in reply:
        return {**reply, **{name: own[name] for name in ("output", "status", "incomplete_details")}}
    return {**reply, **{name: own[name] for name in ("content", "stop_reason") if name in reply}}


def _chat(held: Sequence[Chunk], pieces: Sequence[Said], reason: str) -> Iterator[bytes]:
    fields = ChatFields(is_stream=not held[0].is_whole).of(pieces)
    role = {"role": "assistant"} if any(_part(chunk.json).get("role") for chunk in held) else {}

    def ending(reply: Body) -> Body:
        choice = {**reply["choices"][0], "finish_reason": reason}
        if "message" in choice:
            choice["message"] = without(choice["message"], *_SAYING) | {"content": None} | fields
        else:
            choice["delta"] = role | fields
        edited: Body = replaced(reply, ("choices", 0), choice)
        return edited

    for chunk in held:
        if at(chunk.json, ("choices", 0, "finish_reason")):
            yield chunk.edited(ending)
        elif not chunk.json.get("choices"):
            yield chunk


def _part(reply: Body) -> Body:
    return at(reply, ("choices", 0, "delta")) or {}
