"""The real agents, through `fixserve connect`. `make test-agents` runs every pair."""

import pytest
from official_types import validate
from support import EVERY_SERVER

from fixserve_compat.agents.programs import PROGRAMS
from fixserve_compat.agents.running import FINISHED, PROOF, obedient_model, run_agent

# One for each API.
IN_CI = {("claude", "mlx-lm"), ("codex", "llama-cpp"), ("pi", "llama-server")}
ALLOWANCE = 32


def pairs(*agents):
    return [
        pytest.param(*pair, marks=pytest.mark.full if pair in IN_CI else pytest.mark.slow)
        for pair in ((agent, server) for server in EVERY_SERVER for agent in agents)
    ]


@pytest.mark.parametrize(("agent", "server"), pairs(*PROGRAMS))
def test_an_agent_does_its_task_and_finishes(running, folder, agent, server):
    run = run_agent(agent, running(server, obedient_model()), folder)
    assert (run.status, FINISHED in run.output) == (0, True), run.output
    assert (folder / "work" / PROOF).read_text().strip() == agent
    assert {each.status for each in run.requests if each.data} == {200}
    assert validate(run.requests)
    for request in (each for each in run.requests if each.data):
        headers = {name.lower(): value for name, value in request.headers.items()}
        assert headers["x-fixserve-agent"] == agent
    if PROGRAMS[agent].tool:
        first, second = (turn.usage for turn in run.turns)
        assert second.cached >= first.prompt - ALLOWANCE


@pytest.mark.parametrize(("agent", "server"), pairs("claude"))
def test_a_second_conversation_reuses_what_it_shares(running, folder, agent, server):
    """All that the two share is measured with the server's count, of a task cut to that start."""
    live = running(server, obedient_model())
    first, second = (run_agent(agent, live, folder, task).turns[0] for task in ("A fig.", "Plums?"))
    assert first.body["system"][0] != second.body["system"][0]
    opening = second.body["messages"][0]
    shared = second.body | {"messages": [opening | {"content": opening["content"][:-1] or "."}]}
    counted = live.post("/v1/messages/count_tokens", shared).events[0]["input_tokens"]
    assert second.usage.cached >= counted - ALLOWANCE > 5000
