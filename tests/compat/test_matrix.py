"""The matrix can fail. A plugin of bad fixes runs on the real, newest mlx-lm."""

import json
from dataclasses import replace

import pytest
from support import FIXSERVE, install_plugin, run

from fixserve_compat import Upstream
from fixserve_compat.installs import environments
from fixserve_compat.matrix.plan import make_plan, upstreams_of
from fixserve_compat.matrix.run import run_matrix

BAD_FIXES = """
    from fixserve import Fix, Wrap, hookimpl
    from fixserve_compat import Case, Check
    from fixserve_compat.mlx_lm.serving import serve

    def get(lab, path):
        with serve(lab) as server:
            yield Check("<script>alert(1)</script> | 200", server.get(path).status == 200)

    def absent(lab): return get(lab, "/absent")
    def alias(lab): return get(lab, "/alias")
    def present(lab): return get(lab, "/v1/models/present")
    def health(lab): return get(lab, "/health")
    def covered(lab): return get(lab, "/fixserve/status")
    def crashes(lab): raise OSError("no disk")
    def silent(lab): return []

    def reroute(old, new):
        def wrapper(wrapped, handler):
            handler.path = new if handler.path == old else handler.path
            wrapped()
        return [Wrap("mlx_lm.server:APIHandler.do_GET", wrapper)]

    FIXES = {
        "works": ({"wraps": reroute("/alias", "/health")}, alias),
        "does-nothing": ({}, absent),
        "does-harm": ({"wraps": reroute("/v1/models/present", "/absent")}, present),
        "claims-too-much": ({}, health),
        "claims-too-little": ({"affects": "<0.1"}, absent),
        "takes-credit": ({}, covered),
        "cannot-run": ({}, crashes),
        "checks-nothing": ({}, silent),
        "has-no-case": ({}, None),
    }

    @hookimpl
    def fixserve_fixes():
        return [Fix(id=f"mlx-lm.t-{n}", symptom="", **extra) for n, (extra, _) in FIXES.items()]

    @hookimpl
    def fixserve_cases():
        return [Case(f"mlx-lm.t-{name}", case) for name, (_, case) in FIXES.items() if case]
"""


def test_bad_fixes_fail_the_run_in_every_format(tmp_path, testbed):
    version, page, table = testbed().environment.version, tmp_path / "m.html", tmp_path / "m.md"
    done = run(
        *(FIXSERVE, "compat", "--version", version, "--fix", "t-*"),
        *("--json", "--html", page, "--markdown", table),
        env=install_plugin(tmp_path, "bad_fixes", BAD_FIXES),
    )
    report = json.loads(done.stdout)
    assert {cell["fix"].removeprefix("mlx-lm.t-"): cell["verdict"] for cell in report["cells"]} == {
        "works": "fixed",
        "does-nothing": "broken",
        "does-harm": "broken",
        "claims-too-much": "not needed",
        "claims-too-little": "broken",
        "takes-credit": "error",
        "cannot-run": "error",
        "checks-nothing": "error",
        "has-no-case": "error",
    }
    assert done.returncode == 1
    assert len(report["problems"]) == 8
    assert "| `mlx-lm.t-does-harm` | broken |" in table.read_text()
    assert "&lt;script&gt;alert(1)" in page.read_text()
    assert "<script" not in page.read_text()


@pytest.mark.full
def test_it_runs_on_the_users_own_environment(testbed):
    environment = testbed("0.31.3").environment
    done = run(FIXSERVE, "compat", "--python", environment.python, "--fix", "sequence-settings")
    assert done.returncode == 0, done.stdout
    assert done.stdout.split()[:3] == ["mlx-lm", "fix", "0.31.3"]
    assert done.stdout.split()[-1] == "fixed"


def test_latest_asks_the_index(registry):
    known = [u for u in upstreams_of(registry) if u.server == "mlx-lm"][-1]
    capped = replace(known, latest=["mlx-lm<0.31.3"])
    found = environments.newest_release(registry.servers["mlx-lm"], capped)
    assert found.version == "0.31.2"
    assert "mlx-lm==0.31.2" in found.pip


def test_an_environment_that_cannot_be_built_is_an_error(registry, tmp_path, monkeypatch):
    monkeypatch.setenv("FIXSERVE_CACHE_DIR", str(tmp_path))
    plan = make_plan(registry, versions=["0.32.2"], fixes=["xtc-tokens"])
    (column,) = plan.columns
    impossible = Upstream("mlx-lm", "0.0.0", pip=["mlx-lm==0.0.0"])
    column = replace(column, build=lambda: environments.build(column.server, impossible))
    (cell,) = run_matrix(replace(plan, columns=[column]), jobs=1).cells
    assert cell.verdict == "error"
    assert "mlx-lm==0.0.0" in cell.problem


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--server", "mlxlm"], "Did you mean 'mlx-lm'"),
        (["--version", "9"], "Choose from"),
        (["--fix", "token-int23"], "Did you mean 'token-int32'"),
        (["--latest", "--version", "0.32.2"], "Give one"),
        (["--html", "/no/such/folder/m.html"], "create that folder"),
    ],
)
def test_a_bad_filter_stops_before_any_work(arguments, message):
    done = run(FIXSERVE, "compat", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
