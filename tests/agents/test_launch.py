"""`fixserve launch`, from a wheel in a fresh environment, with the real servers and agents."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import ROOT, eventually, new_environment, run, write

from fixserve_compat.agents.programs import PROGRAMS, folders_with
from fixserve_compat.agents.running import (
    FINISHED,
    PROOF,
    obedient_model,
    on_loopback_alone,
    task_of,
)
from fixserve_compat.installs.environments import uv
from fixserve_compat.installs.store import bytecode_variables
from fixserve_compat.mlx_vlm.serving import tiny_gemma

pytestmark = pytest.mark.full
FILES = {"mlx": "mlx", "gguf": "model.gguf"}
IN_CI = {("claude", "gguf"), ("pi", "mlx")}
# It stands in for an agent, and runs until it is told to end.
WAITING_AGENT = '#!/bin/sh\necho "started $NAME"; while [ ! -e "end-$NAME" ]; do sleep 0.05; done\n'


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Return the folder of the commands of an environment that has only fixserve's wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--out-dir", str(folder), str(ROOT))
    python = new_environment(folder / "environment")
    uv("pip", "install", "--python", str(python), str(next(folder.glob("*.whl"))))
    return python.parent


class User:
    """Has a scratch home, a folder to work in, and only these folders on PATH."""

    def __init__(self, folder, programs):
        self.work = folder / "work"
        self.home = folder / "home"
        self.output = folder / "output"
        for each in (self.work, self.home):
            each.mkdir()
        path = os.pathsep.join([str(folder / "bin"), *map(str, programs), "/usr/bin", "/bin"])
        self.variables = {"HOME": str(self.home), "PATH": path, **bytecode_variables()}

    def start(self, *command, variables=None):
        with self.output.open("w") as output:
            return subprocess.Popen(
                on_loopback_alone(list(map(str, command))),
                cwd=self.work,
                env=self.variables | (variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def run(self, *command, variables=None):
        return self.start(*command, variables=variables).wait(300), self.output.read_text()

    def wait_for(self, text):
        eventually(lambda: text in self.output.read_text(), seconds=120)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == str(self.home):
                    found.append(process)
        return found


@pytest.fixture
def user_with(installed, testbed, folder):
    """Return a function that gives a user who has installed one server, and these agents."""
    users = []

    def get(server, *agents, version=None):
        version = version or ("9222" if server == "llama-server" else None)
        environment = testbed(version, server).environment
        programs = [installed, Path(environment.binary or environment.python).parent]
        users.append(
            User(folder, [*(each for name in agents for each in folders_with(name)), *programs])
        )
        if not agents:
            write(folder / "bin/pi", WAITING_AGENT).chmod(0o755)
        return users[-1]

    yield get
    for process in (process for user in users for process in user.processes()):
        process.kill()


@pytest.mark.parametrize(
    ("agent", "kind"),
    [
        pytest.param(agent, kind, marks=() if (agent, kind) in IN_CI else pytest.mark.slow)
        for agent in PROGRAMS
        for kind in FILES
    ],
)
def test_an_agent_finishes_its_task_and_no_process_is_left(user_with, agent, kind):
    user = user_with("mlx-lm" if kind == "mlx" else "llama-server", agent)
    program = PROGRAMS[agent]
    command = ("fixserve", "launch", agent, obedient_model() / FILES[kind], "--")
    status, output = user.run(
        *command, *program.arguments, task_of(agent), variables=program.variables
    )
    assert (status, FINISHED in output) == (0, True), output
    assert (user.work / PROOF).read_text().strip() == agent
    assert [each.cmdline() for each in user.processes()] == []
    (log,) = (user.home / ".cache/fixserve/logs").glob("*.log")
    assert ("fixserve is ready" in log.read_text(), "fixserve is ready" in output) == (True, False)
    assert ("too small for claude" in output) == (agent == "claude")


@pytest.mark.parametrize("moment", ["Its log", "started"])
def test_ctrl_c_leaves_no_process(user_with, moment):
    user = user_with("llama-server")
    process = user.start("fixserve", "launch", "pi", obedient_model() / FILES["gguf"])
    user.wait_for(moment)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(120) != 0
    assert [each.cmdline() for each in user.processes()] == []
    assert "Traceback" not in user.output.read_text()


def test_a_kill_leaves_no_server_and_the_key_is_on_no_command_line(user_with):
    user = user_with("llama-server")
    variables = {"FIXSERVE_API_KEY": "the-key"}
    process = user.start(
        "fixserve", "launch", "pi", obedient_model() / FILES["gguf"], variables=variables
    )
    user.wait_for("started")
    assert "the-key" not in repr([each.cmdline() for each in user.processes()])
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    eventually(lambda: not user.processes())


def test_two_agents_share_one_server_which_ends_after_the_last(user_with):
    user = user_with("llama-server")
    launch = f"fixserve launch pi {obedient_model() / FILES['gguf']}"
    script = f"(NAME=a {launch}; echo ended a) & NAME=b {launch}; echo ended b; wait"
    process = user.start("sh", "-c", script)
    for name in "ab":
        user.wait_for(f"started {name}")
    output = user.output.read_text()
    assert (output.count("Starting llama-server"), output.count("Using the server")) == (1, 1)
    (server,) = [each for each in user.processes() if each.name() == "llama-server"]
    for name, stays in (("a", True), ("b", False)):
        (user.work / f"end-{name}").touch()
        user.wait_for(f"ended {name}")
        assert server.is_running() == stays
    assert (process.wait(60), user.processes()) == (0, [])


def test_a_server_of_the_users_own_is_used_and_left_running(user_with):
    user = user_with("llama-server")
    (user.work / "end-").touch()
    (user.work / "own.gguf").symlink_to(obedient_model() / FILES["gguf"])
    script = (
        "fixserve llama-server -m own.gguf --port 9000 2> log & "
        "until grep -q listening log; do sleep 0.05; done; "
        f"fixserve launch pi {obedient_model() / FILES['gguf']} && fixserve status 127.0.0.1:9000; "
        "kill $!; wait"
    )
    _, output = user.run("sh", "-c", script)
    assert "Using the server at http://127.0.0.1:9000" in output
    assert "server: ready" in output


@pytest.mark.parametrize(("server", "version"), [("mlx-vlm", None), ("llama-cpp", "0.3.16")])
@pytest.mark.slow
def test_the_other_two_servers_are_chosen(user_with, labs, server, version):
    user = user_with(server, version=version)
    (user.work / "end-").touch()
    model = tiny_gemma(labs(server)) if server == "mlx-vlm" else obedient_model() / FILES["gguf"]
    python = labs(server, version).environment.python
    command = ["fixserve", "--python", python, "launch", "pi", model]
    if server == "mlx-vlm":  # this model's config.json gives no context size
        status, output = user.run(*command)
        assert (status, "Give it with --context" in output, user.processes()) == (2, True, [])
        command += ["--context", "32768"]
    status, output = user.run(*command)
    assert (status, f"Starting {server}" in output, "started" in output) == (0, True, True), output
    assert user.processes() == []


@pytest.mark.slow
def test_a_repository_is_downloaded_and_then_serves_without_a_network(user_with):
    user = user_with("mlx-lm")
    (user.work / "end-").touch()
    command = ("fixserve", "launch", "pi", "HuggingFaceTB/SmolLM2-135M-Instruct")
    own = {**user.variables, "HF_HOME": str(user.home / "hub")}
    done = run("env", f"PATH={own['PATH']}", *command, env=own, cwd=user.work)
    assert (done.returncode, "Downloading" in done.stderr) == (0, True), done.stderr
    assert not list((user.home / "hub").rglob("*.onnx"))
    status, output = user.run(*command, variables=own)
    assert (status, "Downloading" in output, "8,192 tokens" in output) == (0, False, True), output


@pytest.mark.slow
def test_a_gguf_in_the_hubs_cache_serves_without_a_network(user_with):
    user = user_with("llama-server")
    (user.work / "end-").touch()
    copy = user.home / ".cache/huggingface/hub/models--org--tiny-GGUF"
    write(copy / "refs/main", "abc")
    write(copy / "snapshots/abc/tiny-Q4_K_M.gguf", "This one is not asked for.")
    (copy / "blobs").mkdir()
    shutil.copy(obedient_model() / FILES["gguf"], copy / "blobs/123")
    (copy / "snapshots/abc/tiny-Q8_0.gguf").symlink_to("../../blobs/123")
    status, output = user.run("fixserve", "launch", "pi", "org/tiny-GGUF:q8_0")
    assert (status, "started" in output, user.processes()) == (0, True, []), output


def test_each_mistake_gets_its_remedy(installed, folder):
    user = User(folder, [installed])
    write(folder / "bin/pi", WAITING_AGENT).chmod(0o755)
    model = obedient_model()
    write(user.work / "vision/config.json", '{"vision_config": {"depth": 1}}')
    write(user.work / "vision/model.safetensors", "")
    for arguments, words in (
        (("codex", model / "mlx"), "npm install -g @openai/codex"),
        (("pi", model / "mlx"), "Install it: uv tool install mlx-lm"),
        (("pi", "vision"), "Install it: uv tool install mlx-vlm"),
        (("pi", model / "model.gguf"), "llama-server was not found.\nInstall it: "),
        (("pi", model / "model.gguf", "--server", "mlx-lm"), "Take --server llama-server"),
        (("pi", "./none.gguf"), "There is nothing at './none.gguf'"),
        (("pi", "vision/config.json"), "is no GGUF file"),
        (("pi", "vision", "-p", "hi"), "launch pi vision -- -p"),
    ):
        status, output = user.run("fixserve", "launch", *arguments)
        assert (status != 0, words in output, "Traceback" in output) == (True, True, False), output


def test_a_server_that_cannot_start_shows_the_end_of_its_log(user_with):
    user = user_with("llama-server")
    (user.work / "cut.gguf").write_bytes((obedient_model() / FILES["gguf"]).read_bytes()[:100_000])
    status, output = user.run("fixserve", "launch", "pi", "cut.gguf")
    assert (status, "The server did not start. Its log" in output) == (2, True), output
    assert user.processes() == []


def test_a_gguf_given_to_mlx_lm_is_sent_to_llama_server(testbed):
    python = testbed().environment.python
    done = run(
        sys.executable, "-m", "fixserve_cli", "--python", python, "mlx-lm", "--model", "a b.gguf"
    )
    assert (done.returncode, "fixserve llama-server -m 'a b.gguf'" in done.stderr) == (2, True)
