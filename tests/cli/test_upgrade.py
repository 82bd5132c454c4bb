"""What was written against an earlier release, or stored by it, works after an upgrade."""

import json
import shutil
import signal
import tarfile
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import ROOT, eventually, new_environment, run, site_packages, started, write

from fixserve_compat.agents.helper import CHAT, Asker, user
from fixserve_compat.agents.scripted import scripted_model
from fixserve_compat.agents.slips import SCHEMAS, tools_for
from fixserve_compat.installs.environments import uv
from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.llama_server.serving import GREEDY_WORDS, USUAL_FLAGS
from fixserve_compat.matrix.docs import read_report
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.workloads.requests import words

pytestmark = [pytest.mark.server, pytest.mark.full]

FIRST_RELEASE = "c41950e"
LAST_RELEASE = "254724c"
OLD_PLUGIN = Path(__file__).with_name("old_plugin")
SETTINGS = """
    disable = ["parrot.unwanted"]
    penalty_window = 512
    stall_seconds = 2
"""
LONG_CHAT = [{"role": "system", "content": words(400)}, user("Hi")]


@dataclass
class Installation:
    """fixserve in an environment of its own, and a server's environment that it has enabled."""

    folder: Path
    tool_python: Path
    server_python: Path

    @property
    def command(self):
        return self.tool_python.with_name("fixserve")

    def fixserve(self, *arguments, **options):
        return run(self.command, *arguments, cwd=self.folder, **options)

    def upgrade(self):
        python = str(self.tool_python)
        uv("pip", "install", "--python", python, "--reinstall-package", "fixserve", str(ROOT))
        assert (site_packages(python) / "fixserve/journal").is_dir()

    def scratch_folder(self):
        """Return a new folder to run a server in, with the settings that the user wrote."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        write(folder / "fixserve.toml", SETTINGS)
        return folder


def install(release, folder, mlx_python):
    """Install a release with the example of its guide, and make an environment with mlx-lm."""
    archived = run("git", "archive", "-o", folder / "old.tar", release, cwd=ROOT)
    assert archived.returncode == 0, "This checkout has no history. Run `git fetch --unshallow`."
    source = folder / "old"
    with tarfile.open(folder / "old.tar") as archive:
        archive.extractall(source, filter="data")
    tool = new_environment(folder / "tool")
    example = source / "examples/fixserve-example"
    uv("pip", "install", "--python", str(tool), str(source), str(example))
    return Installation(folder, tool, new_environment(folder / "server", mlx_python))


def add_parrot(installation):
    """Install the old plugin beside fixserve, and its server in the server's environment."""
    tool = site_packages(installation.tool_python)
    shutil.copytree(OLD_PLUGIN / "parrot_plugin", tool / "parrot_plugin")
    about = tool / "parrot_plugin-1.dist-info"
    write(about / "METADATA", "Metadata-Version: 2.1\nName: parrot_plugin\nVersion: 1\n")
    write(about / "entry_points.txt", "[fixserve]\nparrot_plugin = parrot_plugin.plugin\n")
    server = site_packages(installation.server_python)
    shutil.copy(OLD_PLUGIN / "parrot.py", server)
    write(server / "parrot-1.0.dist-info/METADATA", "Name: parrot\nVersion: 1.0\n")


def say(server, text, **fields):
    return server.chat([user(text)], **fields)


def check_inside_the_server(server):
    """Wraps, steps and hooks."""
    assert say(server, "limit", max_tokens=9).text == "9."
    assert say(server, "steps here").text == "before-here-1!"
    assert say(server, "steps again").text == "before-again-2!"
    assert say(server, "facts", stream=True).text == "True None None."
    for text, message in (("rude", "Be polite."), ("ruder", "Be more polite.")):
        reply = say(server, text)
        assert (reply.status, reply.error["message"]) == (400, message)
    for stream in (False, True):
        reply = say(server, "hello", loud_inside=True, stream=stream)
        assert (reply.text, reply.ok) == ("HELLO.", True)


def check_the_status(server):
    """Events, notes, and the states that the settings give."""
    (status,) = server.get("/fixserve/status").events
    (parrot,) = [each for each in status["servers"] if each["name"] == "parrot"]
    fixes = {fix["id"]: fix for fix in parrot["fixes"]}
    assert fixes["parrot.steps"]["state"] == "on"
    assert fixes["parrot.unwanted"]["state"] == "disabled"
    assert fixes["parrot.wraps"]["note"] == "Tells limits."
    assert fixes["parrot.wraps"]["events"]["repaired"] == 1
    assert fixes["parrot.hooks"]["events"]["refused"] >= 1


def check_the_gateway(server, folder):
    """The layer, the backend, the private socket and supervision."""
    assert server.get("/v1/models").events == [{"data": [{"id": "polly"}], "socket": "AF_UNIX"}]
    assert server.post("/v1/perch", {"cracker": 1}).error["message"] == "No crackers."
    assert server.post("/v1/other", {"cracker": 1}).status == 404
    for stream in (False, True):
        reply = say(server, "hello", loud_outside=True, stream=stream)
        assert (reply.text, reply.ok) == ("HELLO.", True)
    assert say(server, "hang").text == "hang."
    assert say(server, "crash").text == "crash."
    assert {"hung", "crashed"} <= {file.name for file in folder.iterdir()}
    assert not say(server, "quit").ok
    assert server.process.wait(60) == 7


def check_the_launch_command(installation):
    launch = (installation.command, "--strict", "--python", installation.server_python, "parrot")
    folder = installation.scratch_folder()
    with started(folder, *launch) as server:
        check_inside_the_server(server)
        check_the_status(server)
        assert "a window of 512" in server.process.log()
        check_the_gateway(server, folder)
    # A process that does not listen is started again too, though it was never ready.
    assert run(*launch, "--worker", cwd=folder).returncode == 7


def check_the_enabled_environment(installation):
    folder = installation.scratch_folder()
    with started(folder, installation.server_python, "-m", "parrot") as server:
        check_inside_the_server(server)
        check_the_status(server)


def prove_a_fix(installation):
    """Run the plugin's case, and return the report."""
    python = installation.server_python
    done = installation.fixserve("compat", "--fix", "parrot.wraps", "--python", python, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def launches(testbed):
    """Return the arguments of `fixserve` that start each server with a disk cache."""
    mlx_lm = testbed()
    with mlx_lm.unpatched() as lab:
        folder = tiny_model(lab, "hybrid")
    mlx_vlm = testbed(server="mlx-vlm").environment.python
    llama_cpp = testbed("0.3.16", "llama-cpp").environment.python
    llama_server = testbed("9222", "llama-server").environment.binary
    gguf = tiny_gguf("hybrid")
    return {
        "mlx-lm": ("--python", mlx_lm.environment.python, "mlx-lm", "--model", folder),
        "mlx-vlm": ("--python", mlx_vlm, "mlx-vlm", "--host", "127.0.0.1", "--model", folder),
        "llama-cpp": ("--python", llama_cpp, "llama-cpp", "--model", gguf, "--n_threads", 1),
        "llama-server": ("--binary", llama_server, "llama-server", "-m", gguf, *USUAL_FLAGS),
    }


@contextmanager
def serving_with_a_disk_cache(installation, name, arguments):
    folder = installation.folder / name
    folder.mkdir(exist_ok=True)
    command = (installation.command, "--disk-cache-bytes", "1GB", *arguments)
    # mlx-vlm's usual folder lists the user's own machines, which it would then call.
    variables = {"MLX_VLM_CLUSTER_STATE_DIR": str(folder / "cluster")}
    with started(folder, *command, env=variables, ready="/v1/models") as server:
        yield server, folder / "cache" / "prompts"


def write_cache_files(installation, name, arguments):
    """Return the text of a cold reply, once its prompt is on disk."""
    with serving_with_a_disk_cache(installation, name, arguments) as (server, files):
        reply = server.chat(LONG_CHAT, model="default_model", max_tokens=4, **GREEDY_WORDS)
        assert (reply.ok, reply.cached_tokens) == (True, 0)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(60)
        assert list(files.iterdir())
    return reply.text


def finished_requests(server):
    return server.get("/fixserve/status").events[0]["requests"]["recent"]


@dataclass
class Upgraded:
    """An upgraded installation, with what the last release had found before the upgrade."""

    installation: Installation
    report: dict
    cold_texts: dict[str, str]


@pytest.fixture(scope="module")
def upgraded(testbed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    installation = install(LAST_RELEASE, folder, testbed().environment.python)
    add_parrot(installation)
    installation.fixserve("enable", "--python", installation.server_python, check=True)
    # This shows that the plugin is one that the old release could run.
    check_the_launch_command(installation)
    report = prove_a_fix(installation)
    texts = {
        name: write_cache_files(installation, name, arguments)
        for name, arguments in launches(testbed).items()
    }
    installation.upgrade()
    return Upgraded(installation, report, texts)


def test_the_plugin_works_under_the_launch_command(upgraded):
    check_the_launch_command(upgraded.installation)


def test_the_plugin_works_in_the_enabled_environment(upgraded):
    check_the_enabled_environment(upgraded.installation)


def test_its_call_format_and_the_example_work_on_mlx_lm(upgraded, tmp_path):
    model = scripted_model({"": "So.</think>((7))"}) / "mlx"
    python = upgraded.installation.server_python
    with started(tmp_path, python, "-m", "mlx_lm.server", "--model", model) as server:
        assert server.post("/v1/completions?v=1", {"prompt": "Hi", "max_tokens": 1}).ok
        said = Asker(server)(CHAT, "Hi", tools=tools_for(CHAT, SCHEMAS))
    assert said.calls == [("peek", {"depth": 7})]


def test_its_releases_and_its_app_are_known(upgraded, tmp_path):
    fixserve = upgraded.installation.fixserve
    done = fixserve("compat", "--server", "parrot", "--server", "macaw", "--version", "9")
    assert "Choose from 1.0, 3.0" in done.stderr
    app = new_environment(tmp_path / "app")
    write(site_packages(app) / "cage.py", "")
    fixserve("enable", "--app", "cage", env={"CAGE_PYTHON": str(app)}, check=True)
    assert list(site_packages(app).glob("*fixserve*.pth"))


def test_its_case_runs_and_the_saved_report_opens(upgraded):
    saved = read_report(upgraded.report)
    assert [(cell.fix, cell.verdict) for cell in saved.cells] == [("parrot.wraps", "fixed")]
    assert read_report(prove_a_fix(upgraded.installation)).cells == saved.cells


@pytest.mark.parametrize("name", ["mlx-lm", "mlx-vlm", "llama-cpp", "llama-server"])
def test_the_cache_files_are_hit(upgraded, testbed, name):
    arguments = launches(testbed)[name]
    with serving_with_a_disk_cache(upgraded.installation, name, arguments) as (live, _):
        reply = live.chat(LONG_CHAT, model="default_model", max_tokens=4, **GREEDY_WORDS)
        (entry,) = eventually(lambda: finished_requests(live))
    assert reply.text == upgraded.cold_texts[name]
    assert reply.cached_tokens > 350
    assert entry["source"] == "disk"


def test_an_environment_that_the_first_release_enabled_stays_enabled(testbed, tmp_path):
    with testbed().unpatched() as lab:
        model = tiny_model(lab, "dense")
    installation = install(FIRST_RELEASE, tmp_path, testbed().environment.python)
    python = installation.server_python
    installation.fixserve("enable", "--python", python, check=True)
    installation.upgrade()
    with started(tmp_path, python, "-m", "mlx_lm.server", "--model", model) as server:
        assert server.post("/v1/completions?v=1", {"prompt": "Hi", "max_tokens": 1}).ok
        assert server.complete("Hi", logit_bias={"9999999": 5}).status == 400
