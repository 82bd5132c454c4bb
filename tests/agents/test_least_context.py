"""Each agent works at the least context that the docs give for it."""

from itertools import pairwise

import pytest
from support import ROOT, write
from tiers import tiered

from fixserve_cli.connect.agents import AGENTS
from fixserve_compat.agents.programs import PROGRAMS
from fixserve_compat.agents.running import FINISHED, run_agent
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model, serve
from fixserve_compat.workloads.requests import words

TURNS = 10
WORDS_IN_A_RESULT = 200


def cue(turn):
    return f"TURN_{turn:02}"


def model_for(agent):
    program = PROGRAMS[agent]
    scripts = {"": after_thinking("No task.", "Hello.")}
    for turn in range(TURNS):
        command = f"cat listing.txt; echo {cue(turn + 1)}"
        reply = qwen_call(program.tool, **{program.parameter: command}) if program.tool else "Seen."
        scripts[cue(turn)] = after_thinking("Another look.", reply)
    scripts[cue(TURNS)] = after_thinking("All is read.", FINISHED)
    return scripted_model(scripts, context=2**16)


def posts_of(run):
    return [each for each in run.requests if each.data and "count" not in each.path]


def test_the_docs_give_the_contexts_that_connect_goes_by():
    rows = (ROOT / "docs/agents.md").read_text().splitlines()
    for name, agent in AGENTS.items():
        (row,) = [row for row in rows if row.startswith(f"| `{name}` |")]
        assert f"| {agent.least_context:,} | {agent.roomy_context:,} |" in row


@pytest.mark.parametrize("agent", tiered(PROGRAMS, full=["pi"], slow=set(PROGRAMS) - {"pi"}))
def test_ten_tool_turns_need_no_compaction(labs, folder, agent):
    """aider has no tools, so it gets as many messages, each with as much text as a result."""
    listing = words(WORDS_IN_A_RESULT)
    write(folder / "work/listing.txt", listing)
    flags = ("-c", AGENTS[agent].least_context)
    with serve(labs("llama-server", "9222"), model_for(agent), *flags) as server:
        if PROGRAMS[agent].tool:
            runs = [run_agent(agent, server, folder, f"Begin with {cue(0)}.")]
        else:
            tasks = [f"{listing} {cue(turn)}" for turn in range(TURNS + 1)]
            runs = [run_agent(agent, server, folder, task) for task in tasks]
    assert (runs[-1].status, FINISHED in runs[-1].output) == (0, True), runs[-1].output
    requests = [each for run in runs for each in posts_of(run)]
    if agent == "opencode":
        (title,) = [each for each in requests if not each.body.get("tools")]
        assert (title.body["reasoning_effort"], title.body["max_tokens"]) == ("none", 256)
        requests.remove(title)
    assert len(requests) == TURNS + 1
    sizes = [len(each.data) for each in requests]
    assert all(later > earlier + len(listing) for earlier, later in pairwise(sizes))
