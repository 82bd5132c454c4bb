"""Installing fixserve, and finding a server. Homebrew, launchd and Windows are a simulation."""

import json
import os
import plistlib
import shlex
import sys
from pathlib import Path

import pytest
import tomli
from packaging.requirements import Requirement
from support import FIXSERVE, ROOT, new_environment, run, site_packages, started, write

from fixserve.host.discovery import find_servers
from fixserve_compat.installs import environments
from fixserve_compat.installs.environments import uv
from fixserve_compat.mlx_lm.models import tiny_model

COMMAND = "mlx_lm.server"
MAIN = "from mlx_lm.server import main\nmain()\n"
PROJECT = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
# What installers write at the top of a script. The last two are for a path with a space.
HEADS = {
    "pip": "#!{python}\n",
    "pipx": "#!{python} -E\n",
    "relocatable": (
        "#!/bin/sh\n"
        """'''exec' "$(dirname -- "$(realpath -- "$0")")"/'python' "$0" "$@"\n' '''\n"""
    ),
    "pip's trampoline": """#!/bin/sh\n'''exec' "{python}" "$0" "$@"\n' '''\n""",
    "uv's trampoline": """#!/bin/sh\n'''exec' '{python}' "$0" "$@"\n' '''\n""",
}


def script(path, text):
    write(path, text).chmod(0o755)
    return path


def on_path(folder):
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.fixture
def real_python(testbed):
    return Path(testbed().environment.python)


@pytest.fixture
def homebrew(real_python, tmp_path):
    """Returns its bin folder, whose link leads through the keg to an environment in libexec."""
    keg = tmp_path / "homebrew/Cellar/mlx-lm/1"
    python = new_environment(keg / "libexec", real_python)
    script(python.with_name(COMMAND), f"#!{python}\n{MAIN}")
    for folder, target in ((keg, "../libexec/bin"), (keg.parents[2], "../Cellar/mlx-lm/1/bin")):
        (folder / "bin").mkdir()
        (folder / "bin" / COMMAND).symlink_to(f"{target}/{COMMAND}")
    return keg.parents[2] / "bin"


@pytest.fixture
def find(registry, monkeypatch):
    def with_path(*folders):
        monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
        return find_servers([registry.servers["mlx-lm"]], None).get("mlx-lm")

    return with_path


@pytest.mark.parametrize("installer", HEADS)
def test_a_script_leads_to_its_python(installer, real_python, find, tmp_path):
    python = new_environment(tmp_path / ("a b" if "tramp" in installer else "env"), real_python)
    home = python.parent if installer == "relocatable" else tmp_path / "scripts"
    real = script(home / COMMAND, HEADS[installer].format(python=python) + MAIN)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / COMMAND).symlink_to(real)
    assert Path(find(tmp_path / "bin").python).parent == python.parent


def test_a_wrapper_is_followed_with_its_variables(real_python, find, tmp_path):
    """As Homebrew's `write_env_script` makes one."""
    python, packages = new_environment(tmp_path / "env"), site_packages(real_python)
    inner = script(tmp_path / "libexec" / COMMAND, f"#!{python}\n{MAIN}")
    wrapper = f'#!/bin/bash\nPYTHONPATH="${{UNSET:-{packages}}}" exec "{inner}"  "$@"\n'
    found = find(script(tmp_path / "bin" / COMMAND, wrapper).parent)
    assert (found.python, found.variables) == (str(python), {"PYTHONPATH": str(packages)})


def test_what_is_broken_or_in_the_current_folder_is_passed_over(
    real_python, find, tmp_path, monkeypatch
):
    script(tmp_path / "stale" / COMMAND, "#!/gone/bin/python\n")
    script(tmp_path / "empty" / COMMAND, f"#!{sys.executable}\n")
    script(tmp_path / "loop" / COMMAND, f"#!/bin/sh\nexec {tmp_path / 'loop' / COMMAND}\n")
    script(tmp_path / COMMAND, f"#!{real_python}\n")
    monkeypatch.chdir(tmp_path)
    broken = ["", ".", *(tmp_path / name for name in ("stale", "empty", "loop"))]
    assert find(*broken) is None
    assert Path(find(*broken, real_python.parent).python).parent == real_python.parent


def test_a_server_with_no_command_is_found_in_the_active_environment(testbed):
    python = Path(testbed("0.3.16", "llama-cpp").environment.python)
    listed = json.loads(run(FIXSERVE, "list", "--json", env=on_path(python.parent)).stdout)
    (server,) = (each for each in listed["servers"] if each["name"] == "llama-cpp")
    assert (server["version"], Path(server["python"]).parent) == ("0.3.16", python.parent)


def test_launch_enable_and_disable_find_homebrews_server(homebrew, tmp_path):
    path, keg = {"PATH": str(homebrew)}, homebrew.parent / "Cellar/mlx-lm/1"
    python = keg / "libexec/bin/python"
    launched = run(FIXSERVE, "mlx-lm", "--help", env=path)
    assert f"runs on {python}, found through {homebrew / COMMAND}" in launched.stderr
    assert ("--prefill-step-size" in launched.stdout, "fixes on" in launched.stderr) == (True, True)
    assert run(FIXSERVE, "--python", sys.executable, "mlx-lm", env=path).returncode == 2

    trigger = site_packages(python) / "_fixserve_enabled.pth"
    for command, exists in (("enable", True), ("disable", False)):
        assert f"for {python}" in run(FIXSERVE, command, env=path).stdout
        assert trigger.exists() == exists


def test_a_missing_server_is_refused_with_its_install_command(tmp_path):
    done = run(FIXSERVE, "mlx-lm", env={"PATH": str(tmp_path)})
    assert (done.returncode, "Install it: uv tool install mlx-lm" in done.stderr) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="On macOS, mlx-lm brings its back end.")
def test_mlx_without_a_back_end_is_refused_with_the_command(real_python, tmp_path):
    python = new_environment(tmp_path / "env")
    for part in site_packages(real_python).glob("mlx_lm*"):
        (site_packages(python) / part.name).symlink_to(part)
    done = run(FIXSERVE, "--python", python, "mlx-lm")
    assert (done.returncode, f"--python {python} 'mlx[cpu]'" in done.stderr) == (2, True)


def test_no_servers_extra_chooses_a_back_end():
    extras = PROJECT["optional-dependencies"]
    needed = [Requirement(line) for name in ("mlx-lm", "mlx-vlm") for line in extras[name]]
    assert [each for each in needed if each.extras] == []


def test_on_windows_it_installs_and_says_that_it_needs_wsl():
    (uvloop,) = (Requirement(line) for line in PROJECT["dependencies"] if "uvloop" in line)
    assert not uvloop.marker.evaluate({"sys_platform": "win32"})
    program = (
        "import sys; sys.platform = 'win32'; "
        "sys.modules.update(dict.fromkeys(['resource', 'fcntl', 'uvloop', 'fixserve'])); "
        "from fixserve_cli.main import main; main()"
    )
    done = run(sys.executable, "-c", program, "--help")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "needs WSL" in done.stderr


def test_the_launchd_job_is_not_throttled_and_finds_homebrew(tmp_path):
    program = (
        "import sys; from fixserve_cli import service, main; "
        "service.manager = service.managers.Launchd; main.main()"
    )
    variables = {"HOME": str(tmp_path), "PATH": "/opt/homebrew/bin:/usr/bin"}
    arguments = ("service", "install", "--", "fixserve", "mlx-lm", "--model", "M")
    assert (
        "launchctl bootstrap"
        in run(sys.executable, "-c", program, *arguments, env=variables).stdout
    )
    job = plistlib.loads((tmp_path / "Library/LaunchAgents/fixserve.mlx-lm.plist").read_bytes())
    assert job["ProcessType"] == "Interactive"
    assert "/opt/homebrew/bin" in job["EnvironmentVariables"]["PATH"].split(":")
    assert job["ProgramArguments"] == [str(FIXSERVE), "mlx-lm", "--model", "M"]
    assert Path(job["StandardErrorPath"]).parent.is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["uv", "pipx"])
def test_real_tool_installs_serve_on_python_3_14(installer, testbed, tmp_path):
    """Both fixserve and mlx-lm are tools, each in its own environment, under a path with spaces."""
    python = environments.install("python", conda=["python"], python="3.14")
    home, commands = tmp_path / "Application Support", tmp_path / "bin"
    places = {"UV_TOOL_DIR": home, "UV_TOOL_BIN_DIR": commands, "PIPX_HOME": home}
    places |= {"PIPX_BIN_DIR": commands, "PIPX_MAN_DIR": home, "PIPX_HOME_ALLOW_SPACE": 1}
    install = [FIXSERVE.with_name("uv"), "tool", "install"]
    if installer == "pipx":
        uv("pip", "install", "--python", str(own := new_environment(tmp_path / "pipx")), "pipx")
        install = [own.with_name("pipx"), "install"]
    for package in (ROOT, "mlx-lm[cpu]==0.32.2"):
        variables = {name: str(value) for name, value in places.items()}
        done = run(*install, "--python", python, package, env=variables)
        assert done.returncode == 0, f"{shlex.join(done.args)}\n{done.stderr}"
    with testbed().unpatched() as lab:
        launch = (commands / "fixserve", "--strict", "mlx-lm", "--model", tiny_model(lab, "dense"))
    with started(tmp_path, *launch, env=on_path(commands)) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert server.post("/v1/messages", body).status == 200
        shape = {"type": "json_schema", "json_schema": {"name": "r", "schema": {"const": 1}}}
        assert server.chat(body["messages"], response_format=shape, max_tokens=9).ok
        assert f"found through {commands / COMMAND}" in server.process.log()
