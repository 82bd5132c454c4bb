"""Reads what a reply says, in terms that are the same for every API, streamed or not.

This shares no code with the gateway's readers, so that a fault in those cannot hide itself.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from fixserve_compat.differential.routes import api_of, only_counts

Event = dict[str, Any]

_ANTHROPIC_STOP_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
}
# Anthropic's input_tokens leaves out the tokens that were read from the cache or written to it.
_ANTHROPIC_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_LAST_RESPONSE_EVENTS = ("response.completed", "response.incomplete")


class ContradictionError(ValueError):
    """A stream's last event says something else than its pieces did."""


@dataclass(eq=False)
class ToolCall:
    """A tool call. Two are equal if their arguments are the same JSON, however it is spaced."""

    name: str = ""
    arguments: str = ""

    def parsed(self) -> Any:
        """Return the value of the arguments, or their text if that is not JSON."""
        try:
            return json.loads(self.arguments)
        except ValueError:
            return self.arguments

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ToolCall):
            return NotImplemented
        return self.name == other.name and self.parsed() == other.parsed()


@dataclass
class Choice:
    """One of a reply's choices. `stop_reason` is in the words of chat completions."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    stop_reason: str | None = None


@dataclass
class Meaning:
    """Holds what a reply says. A count is None if the reply does not give it."""

    choices: list[Choice] = field(default_factory=list)
    prompt_tokens: int | None = None
    generated_tokens: int | None = None

    def as_places(self) -> dict[str, list[Any]]:
        """Return the same as a table of places and values, which is how answers are compared."""
        return {
            "text": [choice.text for choice in self.choices],
            "reasoning": [choice.reasoning for choice in self.choices],
            "calls": [call for choice in self.choices for call in choice.calls],
            "stop reason": [choice.stop_reason for choice in self.choices],
            "prompt tokens": [self.prompt_tokens],
            "generated tokens": [self.generated_tokens],
        }


def read_meaning(route: str, events: list[Event]) -> Meaning:
    """Read a whole reply, given as one event, or the events of a stream."""
    if only_counts(route):
        return Meaning(prompt_tokens=events[0].get("input_tokens") if events else None)
    api = api_of(route)
    if api == "anthropic":
        return _read_message(events)
    if api == "responses":
        return _read_response(events)
    return _read_completion(events)


def _read_completion(events: list[Event]) -> Meaning:
    choices: dict[int, Choice] = {}
    usage: Event = {}
    for event in events:
        usage = event.get("usage") or usage
        for piece in _pieces_of(event):
            _add_piece(choices.setdefault(piece.get("index", 0), Choice()), piece)
    in_order = [choices[index] for index in sorted(choices)]
    return Meaning(in_order, usage.get("prompt_tokens"), usage.get("completion_tokens"))


def _pieces_of(event: Event) -> list[Event]:
    """Return an event's choices. On llama-server's own /completion, an event is one choice."""
    if "stop" not in event:
        return event.get("choices") or []
    reason = "length" if event.get("stop_type") == "limit" else "stop"
    piece = {"index": event.get("index", 0), "text": event.get("content")}
    return [piece | {"finish_reason": reason if event["stop"] else None}]


def _add_piece(choice: Choice, piece: Event) -> None:
    message = piece.get("message") or piece.get("delta") or {"content": piece.get("text")}
    choice.text += message.get("content") or ""
    choice.reasoning += message.get("reasoning_content") or message.get("reasoning") or ""
    choice.stop_reason = piece.get("finish_reason") or choice.stop_reason
    for position, part in enumerate(message.get("tool_calls") or ()):
        index = part.get("index", position)
        while len(choice.calls) <= index:
            choice.calls.append(ToolCall())
        function = part.get("function") or {}
        call = choice.calls[index]
        call.name = function.get("name") or call.name
        call.arguments += function.get("arguments") or ""


def _read_message(events: list[Event]) -> Meaning:
    choice = Choice()
    usage: Event = {}
    calls_by_block: dict[int, ToolCall] = {}
    for event in events:
        message = event.get("message", event)
        delta = event.get("delta") or {}
        usage.update(message.get("usage") or {})
        for block in message.get("content") or ():
            _add_block(choice, block)
        if started := event.get("content_block"):
            _add_block(choice, started)
            if started.get("type") == "tool_use":
                calls_by_block[event["index"]] = choice.calls[-1]
        choice.text += delta.get("text") or ""
        choice.reasoning += delta.get("thinking") or ""
        if delta.get("partial_json"):
            calls_by_block[event["index"]].arguments += delta["partial_json"]
        if reason := message.get("stop_reason") or delta.get("stop_reason"):
            choice.stop_reason = _ANTHROPIC_STOP_REASONS.get(reason, reason)
    for call in choice.calls:
        call.arguments = call.arguments or "{}"
    prompt_tokens = sum(usage.get(name) or 0 for name in _ANTHROPIC_INPUT_COUNTS)
    return Meaning([choice], prompt_tokens, usage.get("output_tokens"))


def _add_block(choice: Choice, block: Event) -> None:
    choice.text += block.get("text") or ""
    choice.reasoning += block.get("thinking") or ""
    if block.get("type") == "tool_use":
        arguments = json.dumps(block["input"]) if block.get("input") else ""
        choice.calls.append(ToolCall(block["name"], arguments))


def _read_response(events: list[Event]) -> Meaning:
    """Read the finished response. A stream repeats that in its last event."""
    if events and "output" in events[0]:
        return _read_finished_response(events[0])
    streamed = Choice(text=_joined_deltas(events, "response.output_text.delta"))
    last = [event for event in events if event.get("type") in _LAST_RESPONSE_EVENTS]
    if not last:
        return Meaning([streamed])
    meaning = _read_finished_response(last[-1]["response"])
    (finished,) = meaning.choices
    arguments = _joined_deltas(events, "response.function_call_arguments.delta")
    if streamed.text != finished.text:
        raise ContradictionError(f"streamed {streamed.text!r}, and ended with {finished.text!r}")
    if arguments and arguments != "".join(call.arguments for call in finished.calls):
        raise ContradictionError(f"streamed {arguments!r}, and ended with {finished.calls}")
    return meaning


def _joined_deltas(events: list[Event], kind: str) -> str:
    return "".join(event["delta"] for event in events if event.get("type") == kind)


def _read_finished_response(response: Event) -> Meaning:
    choice = Choice()
    for item in response.get("output") or ():
        parts = item.get("content") or item.get("summary") or ()
        text = "".join(part.get("text") or "" for part in parts)
        if item["type"] == "message":
            choice.text += text
        elif item["type"] == "reasoning":
            choice.reasoning += text
        elif item["type"] == "function_call":
            choice.calls.append(ToolCall(item["name"], item["arguments"]))
    if response.get("status") == "incomplete":
        choice.stop_reason = "length"
    else:
        choice.stop_reason = "tool_calls" if choice.calls else "stop"
    usage = response.get("usage") or {}
    return Meaning([choice], usage.get("input_tokens"), usage.get("output_tokens"))
