"""What a coding agent needs: its API, its roles, its tool calls, and to hear of a full context."""

import json
import re
from collections.abc import Iterator
from typing import Any

from fixserve.protocol.paths import at, objects_in
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, said_in, user
from fixserve_compat.doctor.findings import Finding, Verdict
from fixserve_compat.doctor.server_probe import Asked, ServerProbe
from fixserve_compat.workloads.requests import words

_WORDS = 30
_LARGEST_CONTEXT = 2**20
_NO_THINKING: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": False}}
_MARKUP = re.compile(r"<\|?tool_call|<function=|\[TOOL_CALLS]|\[ARGS]|to=functions")
_DEEP = {"type": "object", "properties": {"deep": {"type": "boolean"}}, "required": ["deep"]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": closed}}
    for name, about in (("look", "Lists the files."), ("rest", "Waits a while."))
    for closed in [_DEEP | {"additionalProperties": False}]
]


def _verdict(is_sound: bool) -> Verdict:
    return "sound" if is_sound else "fault"


def apis(probe: ServerProbe) -> Iterator[Finding]:
    bodies: dict[str, dict[str, Any]] = {
        MESSAGES: {"messages": [user("Hello")], "max_tokens": 2},
        RESPONSES: {"input": "Hello", "max_output_tokens": 16},
    }
    for (route, body), agent in zip(bodies.items(), ("Claude Code", "Codex"), strict=True):
        body |= {"model": probe.model, "temperature": 0}
        reply = Asked(**vars(probe.server.post(route, body)), request=body)
        yield Finding(
            f"Is there {route}, which {agent} needs?",
            "fault"
            if reply.status in (404, 405)
            else "sound"
            if reply.status == 200
            else "cannot tell",
            [f"POST {route}: {reply}"],
            {"*": f"{route.removeprefix('/v1/')}-api"},
            [reply],
        )


def roles(probe: ServerProbe) -> Iterator[Finding]:
    question, (system, hello) = "Is a message refused or dropped?", probe.fresh("Hello")
    size = probe.ask([system, hello], max_tokens=1).usage.get("prompt_tokens")
    told = {"role": "system", "content": words(_WORDS)}
    histories = {
        "developer": [system, told | {"role": "developer"}, hello],
        "a second system message": [system, told, hello],
        "a late system message": [system, hello, told],
    }
    replies = {name: probe.ask(history, max_tokens=1) for name, history in histories.items()}
    gains = {name: r.usage.get("prompt_tokens", 0) - (size or 0) for name, r in replies.items()}
    lost = [name for name, r in replies.items() if not r.ok or (size and gains[name] < _WORDS)]
    evidence = [
        f"{name}: its {_WORDS} words add {gains[name]} tokens" if reply.ok else f"{name}: {reply}"
        for name, reply in replies.items()
    ]
    verdict = _verdict(not lost) if size or lost else "cannot tell"
    yield Finding(question, verdict, evidence, {"*": "chat-history"}, [replies[n] for n in lost])


def _loss_in(reply: Asked) -> str:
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
    question, chat = "Is a tool call lost?", probe.fresh("Call the tool look, with deep true.")
    replies = [first := probe.ask(chat, tools=_TOOLS, max_tokens=64, **_NO_THINKING)]
    if has_called := bool(said_in(CHAT, first).calls):
        cut = max(first.usage.get("completion_tokens", 0) * 2 // 3, 2)
        replies.append(probe.ask(chat, tools=_TOOLS, max_tokens=cut, **_NO_THINKING))
    if losses := [loss for loss in map(_loss_in, replies) if loss]:
        yield Finding(question, "fault", losses, {"*": "tool-calls"}, replies)
    elif has_called:
        yield Finding(question, "sound", ["A call arrives, and of one that is cut, its text."])
    else:
        yield Finding(question, "cannot tell", ["The model calls no tool by itself."])

    named = {"type": "function", "function": {"name": "rest"}}
    reply = probe.ask(chat, tools=_TOOLS, tool_choice=named, max_tokens=64, **_NO_THINKING)
    said = said_in(CHAT, reply)
    names = {name for name, _ in said.calls}
    is_unknown = not names and said.finish == "length" and ("rest" in said.text or not said.text)
    verdict = "cannot tell" if is_unknown else _verdict(names == {"rest"})
    evidence = [f"with `rest` named, the calls are {sorted(names)}: {reply}"]
    yield Finding("Does tool_choice hold?", verdict, evidence, {"*": "constraints"}, [reply])


def full_context(probe: ServerProbe) -> Iterator[Finding]:
    question = "Does a full context get an error that agents know?"
    entries = objects_in(at(probe.server.get("/v1/models").events, (0, "data")))
    entry = next((e for e in entries if e.get("id") == probe.model), at(entries, (0,)))
    told = (
        at(entry, path) for path in (("context_length",), ("max_model_len",), ("meta", "n_ctx"))
    )
    size = next((size for size in told if type(size) is int and size <= _LARGEST_CONTEXT), None)
    if size is None and probe.patched:
        yield Finding(question, "cannot tell", ["The model does not name its context size."])
        return
    if size is None:  # and a guess could keep the server busy for an hour
        why = "/v1/models does not tell the context size, so an agent has to guess it."
        yield Finding(question, "fault", [why], {"*": "model-list"}, [probe.ask([user("Hello")])])
        return
    reply = probe.ask(probe.fresh(words(size)), max_tokens=1)
    is_known = reply.status == 400 and at(reply.error, ("code",)) == "context_length_exceeded"
    evidence = [f"with {size} words for a context of {size} tokens: {reply}"]
    reply.request["messages"] = [user(f"({size} words)")]
    yield Finding(question, _verdict(is_known), evidence, {"*": "context-limit"}, [reply])
