"""Each way of starting, with fixserve in the checkout, from a wheel, and from a git URL."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import FIXSERVE, ROOT, new_environment, run, site_packages, started
from tiers import slow

from fixserve_compat.installs import environments
from fixserve_compat.installs.environments import uv
from fixserve_compat.matrix.plan import upstreams_of
from fixserve_compat.mlx_lm.models import tiny_model

SERVE = "from mlx_lm.server import main; main()"
CHILD = "import subprocess as s, sys; s.run([sys.executable, '-m', 'mlx_lm.server', *sys.argv[1:]])"
WAYS = {
    "launch": ["fixserve", "mlx-lm"],
    "launch elsewhere": ["fixserve", "--python", "bare", "mlx-lm"],
    "console script": ["fixserve", "run", "--", "script"],
    "module": ["fixserve", "run", "--", "bare", "-m", "mlx_lm.server"],
    "package": ["fixserve", "run", "--", "bare", "-m", "mlx_lm", "server"],
    "import": ["fixserve", "run", "--", "bare", "-c", SERVE],
    "child": ["fixserve", "run", "--", "bare", "-c", CHILD],
    "enable": ["enabled", "-m", "mlx_lm.server"],
    "activate first": ["own", "-c", f"import fixserve; fixserve.activate(); {SERVE}"],
    "activate later": [
        *("own", "-c"),
        "from mlx_lm.server import main; import fixserve; fixserve.activate(); main()",
    ],
}


@pytest.fixture(scope="module")
def model(testbed):
    with testbed().unpatched() as lab:
        return tiny_model(lab, "dense")


@pytest.fixture(scope="module")
def requirements(tmp_path_factory):
    """How to install the working tree, by the kind of source."""
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    for name in ("plugins", "patches", "compat", "cli"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *step, cwd=repository, check=True)
    uv("build", "--out-dir", str(folder), str(repository))
    return {
        "checkout": ["--editable", str(ROOT)],
        "wheel": [str(next(folder.glob("*.whl")))],
        "git": [f"git+{repository.as_uri()}"],
    }


@pytest.fixture(
    scope="module",
    params=[
        "wheel",
        *(pytest.param(source, marks=pytest.mark.full) for source in ("checkout", "git")),
    ],
)
def installed(request, requirements, testbed, tmp_path_factory):
    """A Python that has mlx-lm and fixserve."""
    python = new_environment(tmp_path_factory.mktemp("own") / "env", testbed().environment.python)
    uv("pip", "install", "--python", str(python), *requirements[request.param])
    return python


def assert_survives(server):
    assert server.complete("Hi", max_tokens=2, top_k=100000, temperature=0.7).ok
    refused = server.complete("Hi", logit_bias={"9999999": 5})
    assert (refused.status, refused.error["param"]) == (400, "logit_bias")
    assert server.complete("Hi", max_tokens=2).ok


@pytest.mark.parametrize("way", WAYS)
def test_a_killing_request_is_served_or_refused(installed, way, testbed, model, tmp_path):
    bare, fixserve = Path(testbed().environment.python), installed.with_name("fixserve")
    names = {"fixserve": fixserve, "own": installed, "bare": bare}
    names["script"] = bare.with_name("mlx_lm.server")
    if way == "enable":
        names["enabled"] = new_environment(tmp_path / "env", bare)
        run(fixserve, "enable", "--python", names["enabled"], check=True)
    with started(
        tmp_path, *(names.get(word, word) for word in WAYS[way]), "--model", model
    ) as server:
        assert_survives(server)
        assert "RuntimeWarning" not in server.process.log()


def test_installing_fixserve_activates_nothing(installed, model, tmp_path):
    with started(tmp_path, installed, "-m", "mlx_lm.server", "--model", model) as server:
        assert not server.complete("Hi", max_tokens=2, top_k=100000, temperature=0.7).ok
        assert not server.complete("Hi", max_tokens=2).ok


def test_activate_reaches_a_function_that_was_imported_with_from(installed):
    program = (
        "from mlx_lm import stream_generate as mine; kept = [mine]; import fixserve; "
        "fixserve.activate(); print(mine is kept[0]); fixserve.deactivate(); print(mine is kept[0])"
    )
    assert run(installed, "-c", program).stdout.split() == ["False", "True"]


@pytest.mark.full
@pytest.mark.parametrize("python", ["3.10", slow("3.12"), "3.13"])
def test_the_server_may_run_on_another_python(registry, python, model, tmp_path):
    upstream = next(u for u in upstreams_of(registry) if u.version == "0.31.3")
    # conda-forge supplies the interpreter, so that the machine need not have it.
    upstream = replace(upstream, conda=["python"], pip=upstream.pip[:2])
    target = environments.build(registry.servers["mlx-lm"], upstream, python).python
    assert run(target, "--version").stdout.startswith(f"Python {python}.")
    assert run(target, "-c", "import wrapt").returncode == 1
    config = tmp_path / "fixserve.toml"
    config.write_text("strict = true")
    with started(tmp_path, FIXSERVE, "--python", target, "mlx-lm", "--model", model) as server:
        assert_survives(server)


@pytest.mark.parametrize("damage", ["removed", "broken"])
def test_python_still_starts_when_fixserve_is_gone(requirements, testbed, tmp_path, damage):
    tool = new_environment(tmp_path / "tool")
    uv("pip", "install", "--python", str(tool), *requirements["wheel"])
    python = new_environment(tmp_path / "server", testbed().environment.python)
    run(tool.with_name("fixserve"), "enable", "--python", python, check=True)
    if damage == "removed":
        shutil.rmtree(tmp_path / "tool")
    else:
        activation = site_packages(tool) / "fixserve/host/activation.py"
        activation.unlink()  # it may be a hard link into uv's cache
        activation.write_text("not Python!")
    plain = run(python, "-c", "print('up')")
    assert (plain.stdout, plain.stderr) == ("up\n", "")
    server = run(python, "-c", "import mlx_lm; print('up')")
    assert server.stdout == "up\n"
    assert "mlx_lm runs without fixes" in server.stderr


def test_the_example_plugin_shows_in_list_and_is_proved_by_compat(requirements, testbed, tmp_path):
    python = new_environment(tmp_path / "env")
    example = shutil.copytree(ROOT / "examples/fixserve-example", tmp_path / "example")
    uv("pip", "install", "--python", str(python), *requirements["wheel"], str(example))
    fixserve = python.with_name("fixserve")
    assert "mlx-lm.query-string" in run(fixserve, "list").stdout
    filters = ("--fix", "query-string", "--version", testbed().environment.version)
    done = run(fixserve, "compat", *filters, "--json", "--html", tmp_path / "m.html")
    assert [cell["verdict"] for cell in json.loads(done.stdout)["cells"]] == ["fixed"]
    assert done.returncode == 0
