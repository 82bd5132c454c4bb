"""What agents do to a conversation that moves its prefix, so that it is read again."""

import time
from typing import Any

from fixserve.protocol.openai import tool_call
from fixserve.protocol.privacy import AGENT_HEADER
from fixserve_compat import Case, Check, Evidence, Lab, LiveServer
from fixserve_compat.agents import helper
from fixserve_compat.agents.cases.common import SERVERS, asking, on_each
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Said, user
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model
from fixserve_compat.agents.slips import tools_for
from fixserve_compat.workloads.requests import words

# A server may keep a cache in blocks, and a template ends a prompt with a few tokens of its own.
_ALLOWANCE = 48
_THOUGHT = words(150, 1)
_SYSTEM = {"role": "system", "content": words(400, 8)}
_READING_SECONDS = 30
_EMPTIES_IDLE_SLOTS = ">=9222"
_LOOKS_ONCE_IT_CAN = {
    "": after_thinking("No such tool.", "I cannot."),
    helper.LOOK: after_thinking("There it is.", qwen_call("look", path="my café", depth="2")),
}


def _goes_on(later: Said, earlier: Said) -> Check:
    is_reused = (later.usage.cached or 0) >= (earlier.usage.prompt or 10**6) - _ALLOWANCE
    return Check("the earlier prompt is reused", is_reused, f"{earlier}, then {later}")


def tool_round(number: int, result: str = "Two figs.") -> list[dict[str, Any]]:
    """Return a call with its reasoning, and its result."""
    call = tool_call(f"call_{number}", "look", '{"path": "x"}')
    return [
        {"role": "assistant", "content": "", "reasoning_content": _THOUGHT, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


def notice_in_a_task(lab: Lab) -> Evidence:
    """After a tool's result, an agent adds a reminder as the user's message."""
    task = [user("Look."), *tool_round(1)]
    notice = user(f"<system-reminder>\n{helper.SECRET}\n</system-reminder>")
    with asking(lab) as ask:
        earlier = ask(CHAT, task, tools=helper.TOOLS)
        later = ask(CHAT, [*task, *tool_round(2), notice], tools=helper.TOOLS)
        yield _goes_on(later, earlier)
        yield Check.equal("the model reads the notice", later.text, helper.HEARD)


def loaded_tool(lab: Lab) -> Evidence:
    """A search loads a deferred tool, which the agent puts into the middle of its list."""
    # llama-server's grammar cannot have this bound, so a fix edits that tool.
    long_text = {"type": "object", "properties": {"text": {"type": "string", "maxLength": 2**19}}}
    first, last = tools_for(MESSAGES, {"find": long_text, "wipe": {"type": "object"}})
    deferred = {**helper.ANTHROPIC_TOOL, "description": helper.LOOK, "defer_loading": True}
    use = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    reference = {"type": "tool_reference", "tool_name": "look"}
    task = [user(words(300, 2))]
    search = [
        {"role": "assistant", "content": [use]},
        user([{"type": "tool_result", "tool_use_id": "a", "content": [reference]}]),
    ]
    with asking(lab, model=scripted_model(_LOOKS_ONCE_IT_CAN)) as ask:
        earlier = ask(MESSAGES, task, tools=[first, last])
        later = ask(MESSAGES, [*task, *search], tools=[first, deferred, last])
        yield _goes_on(later, earlier)
        yield Check.equal("it is shown, and called", later.calls, [("look", helper.ARGUMENTS)])


def summary_for_codex(lab: Lab) -> Evidence:
    """Inside a task, Codex asks for a summary and leaves its tools out."""
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": _THOUGHT}]}
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": "Two figs."}
    task = [user("Look."), {**thought, "summary": []}, call, result]
    tools = tools_for(RESPONSES, helper.OTHER_TOOL)
    with asking(lab) as ask:
        ask.server.headers |= {AGENT_HEADER: "codex", "thread-id": "1"}
        earlier = ask(RESPONSES, task, tools=tools)
        later = ask(RESPONSES, [*task, user(f"Sum it up. {helper.SECRET}")], tools=[])
        yield _goes_on(later, earlier)
        yield Check.equal("the model reads the request", later.text, helper.HEARD)


def after_a_summary_for_codex(lab: Lab) -> Evidence:
    """Codex goes on from a summary, and sends its second instruction after the first task."""
    first, second = ({"role": "developer", "content": words(300, seed)} for seed in (9, 10))
    summary = user("Another language model started to solve this problem. It saw two figs.")
    with asking(lab) as ask:
        earlier = ask(RESPONSES, [first, second, user("Look.")])
        later = ask(RESPONSES, [first, user("Look."), second, summary, user(helper.SECRET)])
        yield _goes_on(later, earlier)
        yield Check.equal("the model reads the new task", later.text, helper.HEARD)


def _next_task(lab: Lab, *, is_hybrid: bool) -> Evidence:
    task = [user("Look."), *tool_round(1, words(300, 3)), *tool_round(2, words(300, 4))]
    with asking(lab, model=helper.helper(is_hybrid=is_hybrid)) as ask:
        earlier = ask(CHAT, task, tools=helper.TOOLS)
        reply = {
            "role": "assistant",
            "content": earlier.text,
            "reasoning_content": earlier.reasoning,
        }
        wait_for_a_read_ahead(ask.server)
        later = ask(CHAT, [*task, reply, user(helper.SECRET)], tools=helper.TOOLS)
    computed = (later.usage.prompt or 0) - (later.usage.cached or 0)
    yield Check("only the new message is read", computed <= _ALLOWANCE, f"{computed} tokens")
    yield Check.equal("the model reads it", later.text, helper.HEARD)


def next_task(lab: Lab) -> Evidence:
    """The user reads the answer to a task with two tool turns, and writes again."""
    return _next_task(lab, is_hybrid=False)


def next_task_of_a_hybrid(lab: Lab) -> Evidence:
    """The same happens on a model with a recurrent state."""
    return _next_task(lab, is_hybrid=True)


def _back_to_the_task(lab: Lab, aside: list[dict[str, Any]], *flags: object) -> Evidence:
    task = [_SYSTEM, user(words(900, 5))]
    with asking(lab, *flags) as ask:
        earlier = ask(CHAT, task, max_tokens=2)
        ask(CHAT, aside, max_tokens=2)
        later = ask(CHAT, [*task, *tool_round(1)], max_tokens=2)
    yield _goes_on(later, earlier)


def back_from_a_sub_agent(lab: Lab) -> Evidence:
    """A task goes on after a short conversation with the same system prompt."""
    return _back_to_the_task(lab, [_SYSTEM, user(words(100, 6))])


def back_into_a_full_pool(lab: Lab) -> Evidence:
    """A task goes on after another conversation, which has left too little room for both."""
    return _back_to_the_task(lab, [user(words(1200, 7))], "-c", 2048)


def after_a_flattened_summary(lab: Lab) -> Evidence:
    """A long task is summed up under another system prompt, and goes on from that summary."""
    task = [_SYSTEM, user(words(1800, 5))]
    with asking(lab) as ask:
        earlier = ask(CHAT, task, max_tokens=2)
        ask(CHAT, [user(words(600, 7))], max_tokens=2)
        later = ask(CHAT, [_SYSTEM, user("So far, two figs.")], max_tokens=2)
        again = ask(CHAT, [*task, *tool_round(1)], max_tokens=2)
    computed = (later.usage.prompt or 0) - (later.usage.cached or 0)
    yield Check("the system prompt is reused", computed <= _ALLOWANCE, f"{computed} tokens")
    yield _goes_on(again, earlier)


def wait_for_a_read_ahead(server: LiveServer, count: int = 1) -> None:
    """Wait until the server has read ahead `count` times, or for a second if that fix is off."""
    deadline = time.monotonic() + _READING_SECONDS
    while (done := read_aheads_of(server)) is not None:
        if done >= count or time.monotonic() > deadline:
            return
        time.sleep(0.05)
    time.sleep(1)


def read_aheads_of(server: LiveServer) -> int | None:
    """Return how often a server has read ahead, or None if that fix is off."""
    status = server.get("/fixserve/status")
    servers = status.events[0]["servers"] if status.status == 200 else ()
    for fix in (fix for each in servers for fix in each["fixes"]):
        if fix["id"].endswith(".read-ahead") and fix["state"] in ("on", "untested"):
            return int(fix["events"].get("repaired", 0))
    return None


CASES = [
    *(
        Case(f"{server}.read-ahead", run, versions=">=0.8.6" if server == "mlx-vlm" else "")
        for run in (next_task, next_task_of_a_hybrid)
        for server in SERVERS
    ),
    Case("llama-server.ram-cache", back_from_a_sub_agent, versions=_EMPTIES_IDLE_SLOTS),
    Case("llama-server.ram-cache", back_into_a_full_pool, versions=_EMPTIES_IDLE_SLOTS),
    Case("llama-server.ram-cache", after_a_flattened_summary, versions=_EMPTIES_IDLE_SLOTS),
    *on_each("agent-notices", notice_in_a_task),
    *on_each("deferred-tools", loaded_tool),
    *on_each("cached-compaction", summary_for_codex),
    *on_each("cached-compaction", after_a_summary_for_codex),
]
