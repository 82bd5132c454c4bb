import itertools
import json

import pytest
from support import FIXSERVE, install_plugin, run

from fixserve_compat.differential.stages import STAGES
from fixserve_compat.differential.traffic import questions
from fixserve_compat.differential.traits import TRAITS
from fixserve_compat.differential.wire import MANNERS

HARMFUL = """
from fixserve import Fix, RequestError, hookimpl

def harm(request, facts):
    if request.body.get("tools"):
        raise RequestError("tools", "No tools.")
    if "max_output_tokens" in request.body:
        return {**request.body, "max_output_tokens": 1}

@hookimpl
def fixserve_fixes():
    return [Fix(id="llama-server.harmful", symptom="None.", request_hooks=[harm])]
"""


def differential(server, *options, env=None):
    done = run(FIXSERVE, "soak", "--differential", "--json", "--server", server, *options, env=env)
    (tally,) = json.loads(done.stdout)
    return done.returncode, tally


@pytest.mark.parametrize(
    ("server", "options"), [*((name, ()) for name in STAGES), ("llama-server", ("--version", 9222))]
)
def test_a_short_run_leaves_no_difference_unclaimed(server, options):
    status, tally = differential(server, "--requests", 80, *options)
    assert (status, tally["examples"]) == (0, [])
    assert tally["served"] > 40


def test_it_catches_a_fix_that_refuses_or_changes_a_valid_request(tmp_path):
    plugin = install_plugin(tmp_path, "harmful", HARMFUL)
    status, tally = differential("llama-server", "--requests", 60, env=plugin)
    examples = "\n".join(tally["examples"])
    assert (status, "No tools." in examples, "output_tokens': '[1]'" in examples) == (1, True, True)


def test_a_seed_fixes_the_traffic_and_it_has_every_kind():
    routes = STAGES["llama-server"][0].routes
    first, again, other = (
        list(itertools.islice(questions("llama-server", routes, "any", seed), 3000))
        for seed in "001"
    )
    assert first == again != other
    assert {question.trait for question in first} == {"", *TRAITS, *MANNERS} - {"plain"}
    assert {question.path for question in first} > set(routes)
