import itertools
import json

import pytest
from support import FIXSERVE, run

from fixserve_compat.soak.run import soak
from fixserve_compat.soak.subjects import SOAKED, SUBJECTS
from fixserve_compat.soak.traffic import requests_of

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", SOAKED)
def test_a_short_soak_finds_nothing(name):
    done = run(FIXSERVE, "soak", "--server", name, "--requests", 120, "--patched-only", "--json")
    (outcome,) = json.loads(done.stdout)
    assert (done.returncode, outcome["examples"]) == (0, [])
    assert outcome["checked"] > 40


def test_the_soak_can_fail(testbed):
    bed = testbed("0.3.16", "llama-cpp")
    outcome = soak(SUBJECTS["llama-cpp"], bed, patched=False, requests=24, clients=2, seed=0)
    assert outcome.faults["failed neighbours"] > 0
    assert not outcome.passed


@pytest.mark.slow
def test_it_notices_wrong_answers_and_deaths(testbed):
    outcome = soak(SUBJECTS["mlx-lm"], testbed(), patched=False, requests=500, clients=8, seed=0)
    assert (outcome.faults["wrong answers"] > 0, outcome.faults["deaths"] > 0) == (True, True)


def test_a_seed_fixes_the_traffic():
    first, again, other = (list(itertools.islice(requests_of(seed, 0), 300)) for seed in (0, 0, 1))
    assert first == again != other
    assert {request.kind for request in first} == {"greedy", "sampled", "leaves", "wrong"}
