"""Drives a real agent through three tasks, with a sub-agent and a compaction, on a scripted model.

Each reply has the cue of the next one in its call, so the model goes through its steps in order.
"""

import time
from dataclasses import dataclass
from pathlib import Path

from fixserve_compat import LiveServer
from fixserve_compat.agents.programs import PROGRAMS
from fixserve_compat.agents.recorder import Recorded
from fixserve_compat.agents.running import run_agent
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model
from fixserve_compat.workloads.requests import words

CONTEXT = 2**16
TOOL_TURNS_IN_A_TASK = 10
_TASKS = 3
_WORDS_IN_THE_FILE = 800
_THOUGHT = "The listing may have changed since the last look, so I read it once more, and compare."
_DONE = "That task is done."
_ERRAND = "ERRAND_CUE"


class RefusedError(RuntimeError):
    """The server cannot serve the agent."""


class UnfinishedError(RuntimeError):
    """The agent has not got through its session."""


@dataclass(frozen=True)
class _Ways:
    """How an agent is made to compact.

    It compacts when it is told of the `small_context`, and its request for that has `wording`.
    """

    wording: str
    small_context: int


_WAYS = {
    "claude": _Ways("create a detailed summary", 49_152),
    "codex": _Ways("CONTEXT CHECKPOINT COMPACTION", 32_000),
    "opencode": _Ways("anchored summary", 30_000),
    "pi": _Ways("context summarization assistant", 24_000),
}
AGENTS = tuple(_WAYS)


def _cue(task: int, step: int) -> str:
    return f"STEP_{task}_{step:02}"


def _call(agent: str, task: int, step: int) -> str:
    """Return the call that the model makes at a step. It has the next step's cue."""
    following = _cue(task, step + 1)
    match agent, task, step:
        case "claude", 1, 3:
            load = qwen_call("ToolSearch", query="select:WebFetch")
            return f"Now {following}.\n\n{load}"
        case "claude", 1, 6:
            return qwen_call("Agent", description=following, prompt=_ERRAND)
        case "opencode", 1, 6:
            return qwen_call("task", description=following, prompt=_ERRAND, subagent_type="general")
        case "codex", 1, 6:
            spawn = qwen_call("multi_agent_v1__spawn_agent", message=_ERRAND)
            return f"Now {following}.\n\n{spawn}"
    program = PROGRAMS[agent]
    return qwen_call(program.tool, **{program.parameter: f"cat listing.txt; echo {following}"})


def model_for(agent: str, *, is_hybrid: bool = False) -> Path:
    """Return a model that takes this agent through its tasks."""
    scripts = {"": after_thinking("No task.", "Hello.")}
    scripts[_ERRAND] = after_thinking("A small errand.", "The errand is done.")
    for task in range(_TASKS):
        for step in range(TOOL_TURNS_IN_A_TASK):
            scripts[_cue(task, step)] = after_thinking(_THOUGHT, _call(agent, task, step))
        scripts[_cue(task, TOOL_TURNS_IN_A_TASK)] = after_thinking("All is read.", _DONE)
    summary = f"<summary>Two tasks are done. Go on with {_cue(_TASKS - 1, 0)}.</summary>"
    scripts[_WAYS[agent].wording] = after_thinking("Time to sum up.", summary)
    return scripted_model(scripts, context=CONTEXT, is_hybrid=is_hybrid)


def is_a_compaction(agent: str, request: Recorded) -> bool:
    """Return whether this is the agent's request for a summary of its conversation."""
    return _WAYS[agent].wording.encode() in request.data


def drive(
    agent: str,
    server: LiveServer,
    folder: Path,
    pause: float,
    described_by: LiveServer | None = None,
) -> list[Recorded]:
    """Run the tasks with a pause between them, and return each request that had a reply made."""
    work = folder / "work"
    work.mkdir()
    (work / "listing.txt").write_text(words(_WORDS_IN_THE_FILE, 0) + "\n")
    requests: list[Recorded] = []
    for task in range(_TASKS):
        if task:
            time.sleep(pause)
        context = _WAYS[agent].small_context if task == _TASKS - 1 else None
        wording = f"Read the listing, from {_cue(task, 0)} on."
        run = run_agent(
            agent,
            server,
            folder,
            wording,
            goes_on=task > 0,
            context=context,
            described_by=described_by,
        )
        if any(
            each.status >= 400 for each in run.requests if each.data and "count" not in each.path
        ):
            raise RefusedError(f"The server has refused a request of {agent}'s.")
        requests += (each for each in run.requests if each.data and "count" not in each.path)
        last_cue = _cue(task, TOOL_TURNS_IN_A_TASK).encode()
        if run.status or not any(last_cue in each.data for each in run.requests):
            raise UnfinishedError(f"{agent} did not finish task {task + 1}:\n{run.output[-600:]}")
    if not any(is_a_compaction(agent, request) for request in requests):
        raise UnfinishedError(f"{agent} did not compact its conversation.")
    return requests
