"""A scripted model with one tool, and what it says in any API."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fixserve.protocol.events import Finish, Reasoning, Text, ToolCall, Usage
from fixserve.protocol.paths import objects_in, text_of
from fixserve.protocol.request import dialect_of
from fixserve_compat import LiveServer, Reply
from fixserve_compat.agents.scripted import (
    CONTEXT,
    after_thinking,
    qwen_call,
    scripted_model,
)
from fixserve_compat.agents.scripted_writer import FOR_EVER

CHAT = "/v1/chat/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
# The cues. A later one beats an earlier one, and a tool's result beats those that ask for a call.
LOOK = "CUE_LOOK"
IN_A_NAMESPACE = "CUE_NAMESPACE"
FREE_TEXT = "CUE_FREE_TEXT"
RAMBLE = "CUE_RAMBLE"
ENDLESS_CALL = "CUE_ENDLESS_CALL"
SECRET = "CUE_SECRET"
# A call that names no offered tool is never streamed. With only this one, that is each call.
OTHER_TOOL = {"other": {"type": "object", "properties": {"path": {"type": "string"}}}}
# What the model says.
GREETING = "Hello there. HALT and more."
SEEN = "I saw two figs."
HEARD = "Heard the secret."
THOUGHT = "I should look."
PATCH = '*** Begin\n+ fig "é"'
ARGUMENTS = {"path": "my café", "depth": 2}
PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "depth": {"type": "integer"}},
    "required": ["path", "depth"],
}
FUNCTION = {"name": "look", "description": "Lists a folder.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC_TOOL = {"name": "look", "description": "Lists a folder.", "input_schema": PARAMETERS}
_LIMITS = {MESSAGES: "max_tokens", RESPONSES: "max_output_tokens"}
_SCRIPTS = {
    "": after_thinking("A greeting.", GREETING),
    LOOK: after_thinking(THOUGHT, qwen_call("look", path="my café", depth="2")),
    IN_A_NAMESPACE: after_thinking("Over there.", qwen_call("disk__peek", where="root")),
    FREE_TEXT: after_thinking("An edit.", qwen_call("edit", input=PATCH)),
    "<tool_response>": after_thinking("It answered.", SEEN),
    RAMBLE: after_thinking("No end.", f"Well{FOR_EVER}"),
    ENDLESS_CALL: after_thinking(
        "A long one.", f"<tool_call>\n<function=look>\n<parameter=path>\nx{FOR_EVER}"
    ),
    SECRET: after_thinking("Found it.", HEARD),
}


def helper(context: int = CONTEXT, *, is_hybrid: bool = False) -> Path:
    """Return the folder of the scripted model that knows the cues above."""
    return scripted_model(_SCRIPTS, context=context, is_hybrid=is_hybrid)


@dataclass
class Said:
    """A reply of any API, streamed or not."""

    reply: Reply
    reasoning: str = ""
    text: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)
    finish: str = ""
    usage: Usage = field(default_factory=Usage)

    @property
    def last(self) -> dict[str, Any]:
        """The whole reply, or the response that ends a stream."""
        objects = [event for event in self.reply.events if isinstance(event, dict)]
        last: dict[str, Any] = objects[-1] if objects else {}
        return last.get("response") or last

    def __str__(self) -> str:
        return f"{self.reply} {self.text[:80]!r} {self.calls} {self.finish} {self.usage}"


def said_in(route: str, reply: Reply) -> Said:
    """Join the events of a reply to a route."""
    dialect = dialect_of(route)
    said = Said(reply)
    calls: dict[int, ToolCall] = {}
    for event in objects_in(reply.events):
        said.usage = merged_usage(said.usage, dialect.usage(event))
        for piece in dialect.content(event):
            if isinstance(piece, Text):
                said.text += piece.text
            elif isinstance(piece, Reasoning):
                said.reasoning += piece.text
            elif isinstance(piece, Finish):
                said.finish = piece.reason or said.finish
            elif isinstance(piece, ToolCall) and piece.index is not None:
                old = calls.get(piece.index, ToolCall(0))
                calls[piece.index] = ToolCall(
                    0, old.name + piece.name, old.arguments + piece.arguments
                )
    summaries = (item.get("summary") for item in objects_in(said.last.get("output")))
    said.reasoning = said.reasoning or "".join(map(text_of, summaries))
    said.text = said.text.strip()
    said.reasoning = said.reasoning.strip()
    said.calls = [(call.name, _parsed(call.arguments)) for call in calls.values()]
    return said


def merged_usage(earlier: Usage, later: Usage | None) -> Usage:
    """Return the latest of each count, as a stream may give them in different events."""
    counts = asdict(later or Usage())
    return replace(earlier, **{name: n for name, n in counts.items() if n is not None})


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


@dataclass(frozen=True)
class Asker:
    """Asks a server's model, greedily."""

    server: LiveServer
    model: str = "default_model"

    def __call__(self, route: str, history: Any, **body: Any) -> Said:
        """Send a history to a route. A text stands for a history of one turn."""
        turns = [user(history)] if isinstance(history, str) else history
        usual: dict[str, Any] = {"model": self.model, "temperature": 0}
        usual["input" if route == RESPONSES else "messages"] = turns
        if route in _LIMITS:
            usual[_LIMITS[route]] = 200
        return said_in(route, self.server.post(route, usual | body))


def user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}
