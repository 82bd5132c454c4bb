"""The gateway's own logic and the pipeline of hooks, in front of a server that has no model."""

import shutil
import sys
from contextlib import contextmanager

import pytest
from support import FIXSERVE, ROOT, install_plugin, started, write

from fixserve_compat.workloads.killing import restarts

LAUNCH = (FIXSERVE, "toy")
RUN = (FIXSERVE, "run", "--", sys.executable, "-m", "toy_server")


@contextmanager
def toy(folder, fixes, command=LAUNCH):
    site = folder / "site"
    env = install_plugin(site, "toy_plugin", (ROOT / "tests/toy_plugin.py").read_text())
    shutil.copy(ROOT / "tests/toy_server.py", site)
    write(site / "toy_server-1.dist-info/METADATA", "Name: toy_server\nVersion: 1")
    with started(folder, *command, env=env | {"TOY_FIXES": fixes}) as server:
        yield server


def fixes_of(server):
    return server.get("/fixserve/status").events[0]["servers"][0]["fixes"]


@pytest.fixture(
    scope="module",
    params=[("inside", RUN), ("inside supervision", LAUNCH), ("outside", LAUNCH)],
    ids=["under run", "in the child", "in the gateway"],
)
def hooked(request, tmp_path_factory):
    with toy(tmp_path_factory.mktemp("toy"), *request.param) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_the_same_hooks_act_wherever_they_run(hooked, stream):
    reply = hooked.complete("say it", ask=True, loud=True, stream=stream)
    assert reply.ok
    assert reply.text == ("PLEASESAYIT" if stream else "PLEASE SAY IT")
    refused = hooked.complete("rude", stream=stream)
    assert (refused.status, refused.error["param"]) == (400, "prompt")
    assert hooked.complete("refuse", loud=True, stream=stream).error == {"message": "No."}


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_hook_can_fail_its_request(hooked, stream):
    reply = hooked.complete("a b taboo c", loud=True, stream=stream)
    assert (reply.status, reply.error["message"]) == (200 if stream else 422, "That is taboo.")
    assert hooked.complete("next").text == "next"


@pytest.mark.parametrize(("stream", "start"), [(False, b'{\n "choices"'), (True, b"data:  {")])
def test_a_reply_that_no_hook_wants_keeps_its_bytes(hooked, stream, start):
    connection = hooked.connection()
    body = b'{"prompt": "a", "stream": %s}' % (b"true" if stream else b"false")
    connection.request("POST", "/v1/completions", body)
    assert connection.getresponse().read().startswith(start)
    connection.close()


def test_the_layer_of_an_earlier_fix_runs_first(tmp_path):
    with toy(tmp_path, "first second") as server:
        assert server.complete("go").text == "go first second"


def test_a_fix_with_layers_and_wraps_keeps_both(tmp_path):
    with toy(tmp_path, "mixed") as server:
        assert server.complete("go").text == "go mixed wrapped"
        (mixed,) = (fix for fix in fixes_of(server) if fix["id"] == "toy.mixed")
        assert (mixed["state"], mixed["events"]) == ("on", {"repaired": 2})


@pytest.mark.parametrize(
    ("name", "command", "state"), [("misfit", LAUNCH, "skipped"), ("mixed", RUN, "disabled")]
)
def test_half_of_such_a_fix_never_acts(tmp_path, name, command, state):
    with toy(tmp_path, name, command) as server:
        assert server.complete("go", ask=True, loud=True).text == "go"
        assert [fix["state"] for fix in fixes_of(server) if name in fix["id"]] == [state]


def test_a_crash_costs_only_the_request_that_causes_it(tmp_path):
    with toy(tmp_path, "supervision") as server:
        assert (server.complete("crash once").text, restarts(server)) == ("crash once", 1)
        cut = server.complete("crash late", stream=True)
        assert (cut.text, cut.error["code"]) == ("crash", "reply_interrupted")
        assert server.complete("crash").error["code"] == "request_kills_server"
        assert server.complete("fine").text == "fine"
        before = restarts(server)
        assert (server.complete("crash").status, restarts(server)) == (400, before)


def test_with_no_layer_that_restarts_it_the_gateway_ends_with_its_child(tmp_path):
    with toy(tmp_path, "outside") as server:
        assert not server.complete("crash").ok
        assert server.process.wait(60) == 1
