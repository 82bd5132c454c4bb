"""Checks what a coding agent needs: its API, its roles, tool calls and a full context's error."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fixserve.protocol.paths import at, objects_in
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, said_in, user
from fixserve_compat.doctor.findings import Finding, Verdict
from fixserve_compat.doctor.server_probe import Asked, ServerProbe
from fixserve_compat.workloads.chats import Messages
from fixserve_compat.workloads.requests import words

_WORDS = 30
_LARGEST_CONTEXT = 2**20
_NO_THINKING: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": False}}
_MARKUP = re.compile(r"<\|?tool_call|<function=|\[TOOL_CALLS]|\[ARGS]|to=functions")
_PARAMETERS = {
    "type": "object",
    "properties": {"deep": {"type": "boolean"}},
    "required": ["deep"],
    "additionalProperties": False,
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": _PARAMETERS}}
    for name, text in (("look", "Lists the files."), ("rest", "Waits a while."))
]
_ASK_FOR_A_CALL = "Call the tool look, with deep true."
# Where an entry of /v1/models may give the context's size.
_CONTEXT_PATHS = (("context_length",), ("max_model_len",), ("meta", "n_ctx"))


def _verdict(is_sound: bool) -> Verdict:
    return "sound" if is_sound else "fault"


def apis(probe: ServerProbe) -> Iterator[Finding]:
    """Send a greeting to Messages and to Responses."""
    yield _api(probe, MESSAGES, "Claude Code", {"messages": [user("Hello")], "max_tokens": 2})
    yield _api(probe, RESPONSES, "Codex", {"input": "Hello", "max_output_tokens": 16})


def _api(probe: ServerProbe, route: str, agent: str, greeting: dict[str, Any]) -> Finding:
    body = greeting | {"model": probe.model, "temperature": 0}
    reply = Asked(**vars(probe.server.post(route, body)), request=body)
    verdicts: dict[int | None, Verdict] = {200: "sound", 404: "fault", 405: "fault"}
    return Finding(
        f"Is there {route}, which {agent} needs?",
        verdicts.get(reply.status, "cannot tell"),
        [f"POST {route}: {reply}"],
        {"*": f"{route.removeprefix('/v1/')}-api"},
        [reply],
    )


def roles(probe: ServerProbe) -> Iterator[Finding]:
    """Check that a message in an unusual role or place makes the prompt longer."""
    system, hello = probe.fresh("Hello")
    size = probe.ask([system, hello], max_tokens=1).usage.get("prompt_tokens")
    extra = {"role": "system", "content": words(_WORDS)}
    histories = {
        "developer": [system, extra | {"role": "developer"}, hello],
        "a second system message": [system, extra, hello],
        "a late system message": [system, hello, extra],
    }
    lost = []
    evidence = []
    for name, history in histories.items():
        reply = probe.ask(history, max_tokens=1)
        gain = reply.usage.get("prompt_tokens", 0) - (size or 0)
        if not reply.ok or (size and gain < _WORDS):
            lost.append(reply)
        outcome = f"its {_WORDS} words add {gain} tokens" if reply.ok else str(reply)
        evidence.append(f"{name}: {outcome}")
    verdict = _verdict(not lost) if size or lost else "cannot tell"
    question = "Is a message refused or dropped?"
    yield Finding(question, verdict, evidence, {"*": "chat-history"}, lost)


def _loss_in(reply: Asked) -> str:
    """Return how a tool call was lost in this reply, or "" if none was."""
    said = said_in(CHAT, reply)
    if not reply.ok:
        return f"the request fails: {reply}" if (reply.status or 500) >= 500 else ""
    if not all(isinstance(arguments, dict) for _, arguments in said.calls):
        return "a call that broke off is delivered"
    if not (said.calls or said.text) and said.finish == "tool_calls":
        return 'finish_reason is "tool_calls", with no call and no text'
    if not (said.calls or said.text or said.reasoning):
        return f"{said.usage.generated} tokens were written, and nothing arrived"
    is_leaked = _MARKUP.search(said.text) and "look" in said.text and said.finish == "stop"
    return f"a call arrives as text: {json.dumps(said.text[-80:])}" if is_leaked else ""


def tool_calls(probe: ServerProbe) -> Iterator[Finding]:
    """Ask for a call, for one that the limit cuts, and for one to a named tool."""
    chat = probe.fresh(_ASK_FOR_A_CALL)
    yield _lost_calls(probe, chat)
    yield _named_tool(probe, chat)


def _lost_calls(probe: ServerProbe, chat: Messages) -> Finding:
    question = "Is a tool call lost?"
    first = probe.ask(chat, tools=_TOOLS, max_tokens=64, **_NO_THINKING)
    replies = [first]
    has_called = bool(said_in(CHAT, first).calls)
    if has_called:
        cut = max(first.usage.get("completion_tokens", 0) * 2 // 3, 2)
        replies.append(probe.ask(chat, tools=_TOOLS, max_tokens=cut, **_NO_THINKING))
    losses = [loss for loss in map(_loss_in, replies) if loss]
    if losses:
        return Finding(question, "fault", losses, {"*": "tool-calls"}, replies)
    if has_called:
        return Finding(question, "sound", ["A call arrives, and of one that is cut, its text."])
    return Finding(question, "cannot tell", ["The model calls no tool by itself."])


def _named_tool(probe: ServerProbe, chat: Messages) -> Finding:
    named = {"type": "function", "function": {"name": "rest"}}
    reply = probe.ask(chat, tools=_TOOLS, tool_choice=named, max_tokens=64, **_NO_THINKING)
    said = said_in(CHAT, reply)
    names = {name for name, _ in said.calls}
    was_cut = not names and said.finish == "length" and ("rest" in said.text or not said.text)
    verdict = "cannot tell" if was_cut else _verdict(names == {"rest"})
    evidence = [f"with `rest` named, the calls are {sorted(names)}: {reply}"]
    return Finding("Does tool_choice hold?", verdict, evidence, {"*": "constraints"}, [reply])


def _listed_context(probe: ServerProbe) -> int | None:
    entries = objects_in(at(probe.server.get("/v1/models").events, (0, "data")))
    entry = next((e for e in entries if e.get("id") == probe.model), at(entries, (0,)))
    for path in _CONTEXT_PATHS:
        size = at(entry, path)
        if type(size) is int and size <= _LARGEST_CONTEXT:
            return size
    return None


def full_context(probe: ServerProbe) -> Iterator[Finding]:
    """Send a prompt that is longer than the context which the server lists."""
    question = "Does a full context get an error that agents know?"
    size = _listed_context(probe)
    if size is None and probe.patched:
        yield Finding(question, "cannot tell", ["The model does not name its context size."])
        return
    if size is None:  # a guess could keep the server busy for an hour
        why = "/v1/models does not tell the context size, so an agent has to guess it."
        yield Finding(question, "fault", [why], {"*": "model-list"}, [probe.ask([user("Hello")])])
        return
    reply = probe.ask(probe.fresh(words(size)), max_tokens=1)
    is_known = reply.status == 400 and at(reply.error, ("code",)) == "context_length_exceeded"
    evidence = [f"with {size} words for a context of {size} tokens: {reply}"]
    reply.request["messages"] = [user(f"({size} words)")]
    yield Finding(question, _verdict(is_known), evidence, {"*": "context-limit"}, [reply])
