"""mlx-lm under `mlx.launch`, with two ranks on loopback. Failures are injected."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from support import FIXSERVE, MLX_LM_RELEASES, eventually, started, two_free_ports, write
from tiers import slow

from fixserve_compat.agents import helper
from fixserve_compat.mlx_lm import serving
from fixserve_compat.mlx_lm.inside import faults, metal
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.workloads import chats
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import ONLY_WORDS, words

pytestmark = pytest.mark.full

CULPRIT = "A zebra"
NEIGHBOUR = {"prompt": words(5), "max_tokens": 40, "stream": True, **ONLY_WORDS}


def kill_family(process):
    with suppress(psutil.NoSuchProcess):
        for member in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                member.kill()


@pytest.fixture
def two_ranks(testbed, tmp_path):
    """`setups` are what each rank runs before its server starts."""

    def start(*flags, setups=("", ""), how="launch", version=None, model=None):
        with testbed(version).unpatched() as lab:
            python, model = lab.environment.python, model or tiny_model(lab, "dense")
        hook = f"""
            import os, runpy, sys
            if sys.orig_argv[2:4] == ["mlx_lm", "server"]:
                inject = runpy.run_path({faults.__file__!r})["inject"]
                exec({setups!r}[int(os.environ["MLX_RANK"])])
        """
        variables = {
            "PYTHONPATH": str(write(tmp_path / "hook/sitecustomize.py", hook).parent),
            "PATH": f"{FIXSERVE.parent}{os.pathsep}{os.environ['PATH']}",
        }
        bare = (python, "-m", "mlx_lm", "server")
        program = {
            "launch": ("fixserve", "--python", python, "mlx-lm"),
            "run": ("fixserve", "run", "--", *bare),
            "unpatched": bare,
        }[how]
        ranks = ("--backend", "ring", "--hosts", "127.0.0.1", "-n", 2)
        launch = (Path(python).with_name("mlx.launch"), *ranks, "--starting-port", two_free_ports())
        command = (*launch, "--", *program, "--model", model, *flags)
        server = stack.enter_context(started(tmp_path, *command, env=variables))
        stack.callback(kill_family, server.process)
        server.timeout = 120
        return server

    with ExitStack() as stack:
        yield start


def test_both_ranks_fit_count_and_refuse_a_prompt_alike(two_ranks):
    ask = helper.Asker(two_ranks())
    turns = [{"role": "developer", "content": "Be brief."}, helper.user("Hi")]
    counted = ask(f"{helper.MESSAGES}/count_tokens", turns).last["input_tokens"]
    assert ask(helper.MESSAGES, words(200_000)).reply.error["code"] == "context_length_exceeded"
    said = ask(helper.MESSAGES, turns, max_tokens=3, stream=True)
    assert (said.usage.prompt, said.finish, restarts(ask.server)) == (counted, "length", 0)


def on_both(fault):
    return (f"inject({fault!r})",) * 2


@pytest.mark.parametrize(
    ("version", "fault"),
    [
        pytest.param(MLX_LM_RELEASES[0], "exception", marks=pytest.mark.slow),
        (None, "memory"),
        pytest.param(None, "nan", marks=pytest.mark.slow),
    ],
)
def test_both_ranks_go_on_after_a_failure_of_both(two_ranks, tmp_path, version, fault):
    server = two_ranks(setups=on_both(fault), version=version)
    right = server.post("/v1/completions", NEIGHBOUR)
    assert server.complete("Hi", logit_bias={"9999999": 5}).status == 400
    assert server.complete("").status == 400
    assert server.complete("Hi", model="no-such-model").error["code"] == "model_not_found"

    def leave():
        raise OSError

    server.post("/v1/completions", NEIGHBOUR | {"seed": 1, "max_tokens": 30_000}, leave)
    (tmp_path / faults.ARMED).touch()
    with ThreadPoolExecutor() as pool:
        begun = threading.Event()
        stream = pool.submit(server.post, "/v1/completions", NEIGHBOUR, begun.set)
        begun.wait(40)
        for path in serving.PATHS.values():
            assert server.complete(CULPRIT, max_tokens=4, **path).status == 500
        assert (stream.result().ok, stream.result().text) == (True, right.text)
    assert server.post("/v1/completions", NEIGHBOUR).text == right.text
    assert restarts(server) == 0


def test_health_tells_the_truth(two_ranks, tmp_path):
    server = two_ranks(setups=on_both("everything"), how="run")
    (tmp_path / faults.ARMED).touch()
    assert server.complete("Hi", max_tokens=2).status == 500
    eventually(lambda: server.get("/health").status == 503)
    (tmp_path / faults.ARMED).unlink()
    eventually(lambda: server.get("/health").status == 200, seconds=120)
    assert server.complete("Hi", max_tokens=2).ok


def test_without_fixserve_a_failure_ends_the_ranks(two_ranks, tmp_path):
    server = two_ranks(setups=on_both("exception"), how="unpatched")
    assert server.complete("Hi", max_tokens=2).ok
    (tmp_path / faults.ARMED).touch()
    server.timeout = 5
    server.complete(CULPRIT, max_tokens=4)
    assert not server.complete("Hi", max_tokens=2).ok


def on_one(rank):
    return tuple(f"inject({'memory' if other == rank else 'none'!r})" for other in range(2))


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_failure_of_one_rank_restarts_both(two_ranks, tmp_path, rank):
    server = two_ranks(setups=on_one(rank))
    right = server.complete(CULPRIT, max_tokens=4, **ONLY_WORDS)
    (tmp_path / faults.ARMED).touch()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.complete, CULPRIT, max_tokens=4, **ONLY_WORDS)
        eventually(lambda: faults.FIRED in server.process.log(), pause=0.1)
        (tmp_path / faults.ARMED).unlink()
        assert (reply.result().ok, reply.result().text) == (True, right.text)
    assert restarts(server) == 1


@pytest.mark.slow
def test_a_request_that_always_fails_on_one_rank_is_refused(two_ranks, tmp_path):
    server = two_ranks(setups=on_one(1))
    (tmp_path / faults.ARMED).touch()
    assert server.complete(CULPRIT, max_tokens=4).error["code"] == "request_kills_server"
    assert server.complete("Hi", max_tokens=2).ok


@pytest.mark.slow
def test_ranks_that_cannot_connect_say_so_and_serve(two_ranks):
    blocked = "import socket; socket.create_connection = lambda *_: open('/no/such/line')"
    server = two_ranks(setups=("", blocked))
    assert server.complete("Hi", max_tokens=2).ok
    assert "the ranks cannot connect" in server.process.log()


@pytest.mark.slow
def test_a_killed_rank_comes_back(two_ranks):
    server = two_ranks()
    right = server.post("/v1/completions", NEIGHBOUR)
    family = psutil.Process(server.process.pid).children(recursive=True)
    ranks = (member for member in family if member.cmdline()[2:4] == ["mlx_lm", "server"])
    next(member for member in ranks if member.environ()["MLX_RANK"] == "1").kill()
    eventually(lambda: restarts(server), pause=0.1)
    assert server.post("/v1/completions", NEIGHBOUR).text == right.text


def test_with_nobody_to_restart_them_the_ranks_end_and_do_not_hang(two_ranks, tmp_path):
    server = two_ranks(setups=on_one(1), how="run")
    (tmp_path / faults.ARMED).touch()
    assert not server.complete(CULPRIT, max_tokens=4).ok
    eventually(lambda: server.process.poll() is not None)
    assert "fixserve: this rank ends" in server.process.log()


@pytest.fixture
def pipelined_hybrid(testbed, tmp_path):
    """The tiny hybrid model, with the index of its weights that a pipeline needs."""
    with testbed().unpatched() as lab:
        folder = Path(shutil.copytree(tiny_model(lab, "hybrid"), tmp_path / "hybrid"))
    with (folder / "model.safetensors").open("rb") as file:
        names = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    index = {"weight_map": dict.fromkeys(names.keys() - {"__metadata__"}, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize(
    ("path", "budget"), [("batch", "100MB"), slow("single", "100MB"), slow("batch", "150000")]
)
def test_both_ranks_resume_from_one_checkpoint(two_ranks, testbed, pipelined_hybrid, path, budget):
    setups = ("", f"os.environ['FIXSERVE_CHECKPOINT_BYTES'] = {budget!r}")
    server = two_ranks("--pipeline", setups=setups, model=pipelined_hybrid)
    body = {"max_tokens": 4, "temperature": 0, **ONLY_WORDS, **serving.PATHS[path]}
    with (
        testbed().unpatched() as lab,
        serving.serve(lab, "--prompt-cache-size", 0, kind="hybrid") as alone,
    ):
        pairs = [(server.chat(m, **body), alone.chat(m, **body)) for _, m in chats.scenes()]
    assert [(reply.ok, reply.text) for reply, _ in pairs] == [(True, c.text) for _, c in pairs]
    assert restarts(server) == 0
    computed = max(chats.computed_tokens(reply) for reply, _ in pairs[1:])
    assert (computed < 100) == (budget == "100MB"), computed


@pytest.mark.slow
def test_both_ranks_undo_a_step_that_metal_fails_on_both(two_ranks, tmp_path):
    """A simulation. Each rank keeps its list of steps in a folder of its own."""
    folders = [tmp_path / f"rank-{rank}" for rank in range(2)]
    run = f"runpy.run_path({metal.__file__!r})['inject']"
    server = two_ranks(setups=tuple(f"{run}({str(folder)!r})" for folder in folders))

    def ask(plan, prompt):
        for folder in folders:
            folder.mkdir(exist_ok=True)
            plan.write(folder)
        reply = server.complete(prompt, max_tokens=4, **ONLY_WORDS)
        return reply, metal.steps_in(folders[0])

    ask(metal.Plan("", times=0), "Hi")
    cured, steps = ask(metal.Plan(metal.NO_MEMORY, largest=64, beyond=100), words(200))
    assert sum(step.tokens for step in steps if not step.has_failed) < 210
    resumed, steps = ask(metal.Plan(metal.NO_MEMORY, beyond=202, times=1), words(200))
    assert [step.tokens for step in steps if step.has_failed] == [1]
    assert (cured.ok, resumed.text, restarts(server)) == (True, cured.text, 0)
