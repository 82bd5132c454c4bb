import json
import re
import signal
import subprocess
import sys

import pytest
from support import (
    FIXSERVE,
    install_plugin,
    new_environment,
    run,
    site_packages,
    snapshot,
    started,
    write,
)

from fixserve_compat.mlx_lm.models import tiny_model

# The developer may have a server on PATH.
NO_SERVERS = {"PATH": "/usr/bin:/bin"}

ECHO_SERVER = """
    import sys
    __version__ = "1"

    def reply():
        return "unpatched"

    if __name__ == "__main__":
        print(reply(), sys.argv[1:])
"""
ECHO_PLUGIN = """
    from fixserve import Fix, Seam, Server, Wrap, hookimpl

    @hookimpl
    def fixserve_servers():
        return [Server(name="echo", distribution="echo", package="echo", launch=["-m", "echo"])]

    @hookimpl
    def fixserve_fixes():
        return [
            Fix(id="echo.works", symptom="", wraps=[Wrap("echo:reply", lambda *_: "patched")]),
            Fix(id="echo.misfit", symptom="", seams=[Seam("echo:gone")]),
        ]
"""
LOADED = "import sys; print(sorted({'fixserve', 'pluggy', 'wrapt'} & sys.modules.keys()))"


@pytest.fixture
def echo(tmp_path):
    """A third party's server in a bare environment, and its plugin beside fixserve."""
    python = new_environment(tmp_path / "server environment")
    write(site_packages(python) / "echo.py", ECHO_SERVER)
    write(site_packages(python) / "echo-1.dist-info/METADATA", "Name: echo\nVersion: 1\n")
    return python, install_plugin(tmp_path / "plugins", "echo_plugin", ECHO_PLUGIN)


def test_list_shows_each_fixs_state_in_an_environment(testbed):
    python = testbed("0.31.3").environment.python
    done = run(FIXSERVE, "--disable", "*.xtc-*", "list", "--python", python, "--json")
    server = json.loads(done.stdout)["servers"][0]
    states = {fix["id"].removeprefix("mlx-lm."): fix["state"] for fix in server["fixes"]}
    assert server["version"] == "0.31.3"
    assert [states[name] for name in ("sequence-settings", "prefill-alone", "xtc-tokens")] == [
        "on",
        "not needed",
        "disabled",
    ]
    assert "mlx-lm (not installed)" in run(FIXSERVE, "list", env=NO_SERVERS).stdout


def test_explain_gives_symptom_reports_and_seams():
    text = run(FIXSERVE, "explain", "mlx-lm.graceful-decode").stdout
    assert "ends the server for everybody" in text
    assert "https://github.com/ml-explore/mlx-lm/issues/1505" in text
    assert "ResponseGenerator._generate" in text


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["explain", "mlx-lm.token-in32"], 2, "Did you mean 'mlx-lm.token-int32'"),
        (["--only", "gracefull-decode", "list"], 2, "Did you mean 'graceful-decode'"),
        (["--penalty-window", "all", "list"], 2, "-1 for the whole context"),
        (["mlx-lm", "--model", "x"], 2, "--python PATH"),
        (["--python", "/no/python", "mlx-lm"], 2, "No Python at"),
        (["--python", "true", "mlx-lm"], 2, "did not answer as Python"),
        (["--strict", "enable"], 2, "fixserve.toml"),
        (["run", "--", "no-such-program"], 127, "Check its name"),
    ],
)
def test_mistakes_get_a_cause_and_a_remedy(arguments, status, message):
    done = run(FIXSERVE, *arguments, env=NO_SERVERS)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)
    assert message in done.stderr


def test_a_launch_counts_its_fixes_and_leaves_help_to_the_server(testbed):
    python = testbed().environment.python
    done = run(FIXSERVE, "--python", python, "--disable", "model-swap", "mlx-lm", "--help")
    assert "--decode-concurrency" in done.stdout
    assert re.match(r"fixserve \S+: mlx-lm \S+, [1-9][0-9] fixes on", done.stderr)
    assert len(done.stderr.splitlines()) < 4


def test_a_plugin_adds_a_launcher_whose_arguments_pass_unchanged(echo):
    python, env = echo
    arguments = ["--only", "--", "a b", "$HOME", "--help"]
    done = run(FIXSERVE, "--python", python.parent.parent, "echo", *arguments, env=env)
    assert done.stdout == f"patched {arguments}\n"
    assert done.stderr.count("echo:gone") == 1


def test_strict_stops_the_server_at_a_skipped_fix(echo):
    python, env = echo
    done = run(FIXSERVE, "--python", python, "--strict", "echo", env=env)
    assert (done.returncode, done.stdout) == (1, "")
    assert "echo.misfit did not apply" in done.stderr


def test_the_off_switch(echo):
    python, env = echo
    done = run(FIXSERVE, "--python", python, "echo", env=env | {"FIXSERVE_DISABLE": "*"})
    assert (done.stdout, done.stderr) == ("unpatched []\n", "")


def test_a_plugin_that_raises_is_named_and_skipped(echo, tmp_path):
    python, env = echo
    install_plugin(tmp_path / "plugins", "faulty", "raise RuntimeError('on load')")
    for command in (["list"], ["--python", python, "echo"]):
        done = run(FIXSERVE, *command, env=env)
        assert done.returncode == 0
        assert done.stderr.count("plugin 'faulty' skipped: RuntimeError: on load") == 1
    assert run(FIXSERVE, "--strict", "list", env=env).returncode == 2


def test_a_plugins_request_hook_runs_with_the_models_facts(testbed, tmp_path):
    source = """
        from fixserve import Fix, RequestError, hookimpl

        def tell(request, facts):
            if facts.vocabulary_size:
                raise RequestError("prompt", f"{facts.vocabulary_size} {facts.context_size}")

        @hookimpl
        def fixserve_fixes():
            return [Fix(id="mlx-lm.tell", symptom="", request_hooks=[tell])]
    """
    with testbed().unpatched() as lab:
        launch = ("--python", lab.environment.python, "mlx-lm", "--model", tiny_model(lab, "dense"))
    env = install_plugin(tmp_path / "plugins", "teller", source)
    with started(tmp_path, FIXSERVE, "--only", "tell", *launch, env=env) as server:
        assert server.complete("Hi").error["message"] == "49152 32768"


def test_run_passes_on_the_exit_status_and_signals():
    assert run(FIXSERVE, "run", "--", sys.executable, "-c", "exit(7)").returncode == 7
    program = (
        "import signal, sys, time; signal.signal(signal.SIGTERM, lambda *_: sys.exit(42)); "
        "print(flush=True); time.sleep(60)"
    )
    command = [FIXSERVE, "run", sys.executable, "-c", program]
    for number, status in ((signal.SIGTERM, 42), (signal.SIGUSR1, -signal.SIGUSR1)):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.send_signal(number)
            assert process.wait(30) == status


def test_a_program_without_a_server_loads_nothing_and_sees_its_own_path(echo):
    python, _ = echo
    assert run(FIXSERVE, "run", python, "-c", LOADED).stdout == "[]\n"
    path = ("-c", "import sys; print(sys.path)")
    assert run(FIXSERVE, "run", python, *path).stdout == run(python, *path).stdout


def test_run_shadows_nothing_and_writes_nothing(echo):
    python, env = echo
    own = site_packages(python) / "pluggy"
    own.symlink_to(site_packages(sys.executable) / "pluggy")
    before = snapshot(python.parent.parent)
    program = (
        "import echo, pluggy, importlib.util as u; "
        "print(echo.reply(), u.find_spec('click'), pluggy.__path__[0])"
    )
    done = run(FIXSERVE, "run", python, "-B", "-c", program, env=env)
    assert done.stdout == f"patched None {own}\n"
    assert snapshot(python.parent.parent) == before


@pytest.mark.parametrize("ways", [["run"], ["enable"], ["run", "enable"], ["run", "run"]])
def test_an_existing_sitecustomize_still_runs(echo, tmp_path, ways):
    python, env = echo
    write(
        tmp_path / "plugins/sitecustomize.py", "import sys; sys.runs = getattr(sys, 'runs', 0) + 1"
    )
    if "enable" in ways:
        run(FIXSERVE, "enable", "--python", python, env=env)
    program = "import sys, echo, sitecustomize as s; print(echo.reply(), sys.runs, s.sys is sys)"
    done = run(*[FIXSERVE, "run"] * ways.count("run"), python, "-c", program, env=env)
    assert done.stdout == "patched 1 True\n"
    assert done.stderr.count("echo:gone") == 1


def test_disable_restores_the_environment_byte_for_byte(echo):
    python, env = echo
    writing = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": ""}
    probe = (python, "-c", "import echo; print(echo.reply())")
    assert run(*probe, env=writing).stdout == "unpatched\n"
    before = snapshot(python.parent.parent)
    for _ in range(2):
        assert run(FIXSERVE, "enable", "--python", python, env=env).returncode == 0
    assert run(*probe, env=writing).stdout == "patched\n"
    assert run(python, "-c", LOADED).stdout == "[]\n"
    assert "Disabled" in run(FIXSERVE, "disable", "--python", python).stdout
    assert snapshot(python.parent.parent) == before
    assert "not enabled" in run(FIXSERVE, "disable", "--python", python).stdout


def test_a_bad_setting_under_enable_is_reported_and_the_program_runs(echo):
    python, env = echo
    run(FIXSERVE, "enable", "--python", python, env=env)
    done = run(python, "-m", "echo", env={"FIXSERVE_ONLY": "echo.work"})
    assert done.stdout == "unpatched []\n"
    assert "Did you mean 'echo.works'" in done.stderr


def test_the_shell_completes_commands():
    words = {"_FIXSERVE_COMPLETE": "bash_complete", "COMP_WORDS": "fixserve ll", "COMP_CWORD": "1"}
    assert run(FIXSERVE, env=words).stdout.split() == ["plain,llama-cpp", "plain,llama-server"]
