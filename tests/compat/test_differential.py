import io
import itertools
import json
import re
import sys
from email import message_from_string

import pytest
from support import install_plugin, new_environment, run, site_packages, write
from tiers import full

from fixserve_compat.differential.answers import read_answer
from fixserve_compat.differential.other_routes import other_questions
from fixserve_compat.differential.routes import is_translated
from fixserve_compat.differential.setups import SETUPS
from fixserve_compat.differential.traffic import questions
from fixserve_compat.differential.traits import TRAITS
from fixserve_compat.differential.wire import MANNERS
from fixserve_compat.installs.sdists import Sdist
from fixserve_compat.installs.upstreams import UPSTREAMS

HARMFUL = """
from fixserve import Fix, RequestError, hookimpl

def harm(request, facts):
    if request.body.get("tools"):
        raise RequestError("tools", "No tools.")
    if "max_tokens" in request.body:
        return {**request.body, "max_tokens": 1}

@hookimpl
def fixserve_fixes():
    return [Fix(id="llama-server.harmful", symptom="None.", request_hooks=[harm])]
"""


OLDER = ("--version", 9222)


def differential(server, *options, python=sys.executable):
    command = (python, "-m", "fixserve_cli", "soak", "--differential", "--json")
    done = run(*command, "--server", server, *options)
    (tally,) = json.loads(done.stdout)
    return done.returncode, tally


@pytest.mark.server
@pytest.mark.parametrize(
    ("server", "options"),
    [
        ("llama-server", OLDER),
        *(full(name, ()) for name in SETUPS),
    ],
)
def test_a_short_run_leaves_no_difference_unclaimed(server, options):
    status, tally = differential(server, "--requests", 80, *options)
    assert (status, tally["examples"]) == (0, [])
    assert tally["served"] > 15


@pytest.mark.server
def test_it_catches_a_fix_that_refuses_or_changes_a_valid_request(tmp_path):
    python = new_environment(tmp_path / "env")
    site = site_packages(python)
    own = str(site_packages(sys.executable))
    write(site / "own.pth", f"import site; site.addsitedir({own!r})")
    install_plugin(site, "harmful", HARMFUL)
    status, tally = differential("llama-server", *OLDER, "--requests", 60, python=python)
    examples = "\n".join(tally["examples"])
    assert status == 1
    assert "No tools." in examples
    assert "generated_tokens=1)" in examples


def test_a_seed_fixes_the_traffic_and_it_has_every_kind():
    routes = SETUPS["llama-server"][0].routes
    first, again, other = (
        list(itertools.islice(questions("llama-server", routes, "any", seed), 3000))
        for seed in "001"
    )
    assert first == again != other
    assert {question.trait for question in first} == {"", *TRAITS, *MANNERS} - {"plain"}
    assert {question.path for question in first} > set(routes)


@pytest.mark.parametrize("server", SETUPS)
def test_a_fair_share_of_the_traffic_goes_to_the_translated_routes(server):
    asked = itertools.islice(questions(server, SETUPS[server][0].routes, "any", "0"), 1000)
    assert sum(is_translated(question.path) for question in asked) > 250


def test_mlx_lms_top_logprobs_must_be_the_bare_ones_in_order():
    def answer(*pairs, is_bare=False):
        top = [{"id": token, "token": str(token), "logprob": value} for token, value in pairs]
        reply = io.BytesIO(json.dumps({"content": [top[0] | {"top_logprobs": top}]}).encode())
        reply.status, reply.headers = 200, message_from_string("Content-Type: application/json")
        return read_answer(reply, "/v1/completions", sorts_logprobs=is_bare)

    bare = answer((1, -2.0), (2, -1.5), is_bare=True)
    assert not bare.differences(answer((2, -1.5), (1, -2.0)))
    assert bare.differences(answer((1, -2.0), (2, -1.5)))
    assert bare.differences(answer((2, -1.5), (1, -2.1)))
    assert bare.differences(answer((2, -1.5), (3, -2.0)))


def never_asked(server, routes):
    seeded = (questions(server, setup.routes, "any", "0") for setup in SETUPS[server])
    asked = [*other_questions("any"), *(q for each in seeded for q in itertools.islice(each, 3000))]
    known = {(q.method, q.path.partition("?")[0]) for q in asked}
    assert len(routes) > 5
    return [(m, p) for m, p in routes if (m, re.sub(r"\{\w+}|:\w+", "0", p)) not in known]


@pytest.mark.full
@pytest.mark.parametrize(
    ("server", "listing"),
    [
        ("mlx-vlm", "from mlx_vlm.server.app import app"),
        ("llama-cpp", "from llama_cpp.server.app import router as app"),
    ],
)
def test_every_route_of_a_fastapi_server_is_asked(testbed, server, listing):
    program = f"""{listing}
import json, fastapi.routing
routes = fastapi.routing.iter_route_contexts(app.routes)
print(json.dumps([(m, r.path) for r in routes for m in r.methods or () if m != "HEAD"]))"""
    done = run(testbed(server=server).environment.python, "-c", program)
    assert never_asked(server, json.loads(done.stdout)) == []


@pytest.mark.full
def test_every_route_of_llama_server_is_asked(tmp_path):
    *_, newest = (upstream for upstream in UPSTREAMS if upstream.server == "llama-server")
    source = Sdist.find(newest.pip).unpack(tmp_path) / "vendor/llama.cpp/tools/server/server.cpp"
    found = re.findall(r'ctx_http\.(get|post|del) ?\("([^"]+)"', source.read_text())
    routes = [(method.upper().replace("DEL", "DELETE"), path) for method, path in found]
    assert never_asked("llama-server", routes) == []
