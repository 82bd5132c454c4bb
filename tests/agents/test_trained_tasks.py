"""SmolLM3-3B, a trained model, keeps calling tools through a task. Each test prints its counts."""

import tempfile
from pathlib import Path

import pytest
import small_tasks
from small_tasks import TASKS, turns_in_the_api, turns_in_the_models_markup, work_on
from trained import SERVERS, serving_smollm3

from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker
from fixserve_compat.agents.running import run_agent

pytestmark = pytest.mark.slow
CONTEXT = 4096


def outcomes_of(server, route, turns_for=turns_in_the_api):
    outcomes = []
    for name in TASKS:
        with tempfile.TemporaryDirectory(prefix="fixserve-") as folder:
            outcomes.append(work_on(name, Asker(server), route, Path(folder), turns_for))
    return outcomes


def counts_of(outcomes, *labels):
    """Return how many tasks were finished, and how many replies kept a call in their text."""
    mended = sum(outcome.is_mended for outcome in outcomes)
    calls = sum(len(outcome.calls) for outcome in outcomes)
    lost = sum(outcome.lost for outcome in outcomes)
    print(
        *labels, f"mended {mended} of {len(TASKS)}, with {calls} calls and {lost} lost", flush=True
    )
    return mended, lost


@pytest.mark.parametrize("name", SERVERS)
def test_it_finishes_as_many_tasks_as_with_a_history_in_its_own_markup(testbed, name):
    with serving_smollm3(testbed(server=name).unpatched(), CONTEXT) as bare:
        _, lost = counts_of(outcomes_of(bare, CHAT), name, "unpatched")
        assert lost > 0
    with serving_smollm3(testbed(server=name).patched(), CONTEXT) as server:
        own = outcomes_of(server, CHAT, turns_in_the_models_markup)
        most, _ = counts_of(own, name, "own markup")
        routes = (CHAT, MESSAGES, RESPONSES)
        counts = [counts_of(outcomes_of(server, route), name, route) for route in routes]
    assert most > 0
    assert all(mended >= most and lost == 0 for mended, lost in counts), counts


def test_pi_finishes_a_task(testbed, folder):
    work = folder / "work"
    work.mkdir()
    small_tasks.set_up("double", work)
    (work / "AGENTS.md").write_text("/no_think")
    task = (
        "Use the edit tool to replace x * 3 with x * 2 in double.py. "
        "Then run python3 double.py with the bash tool."
    )
    lab = testbed(server="llama-server").patched()
    with serving_smollm3(lab, 2**15, "--temp", 0) as server:
        run = run_agent("pi", server, folder, task, seconds=300)
    assert (run.status, small_tasks.is_mended("double", work)) == (0, True), run.output
