"""`enable --app`, on real Pythons that lie where the apps keep theirs."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import FIXSERVE, new_environment, run, site_packages, snapshot, write

ENGINE = ".lmstudio/extensions/backends/vendor/_amphibian/app-mlx-generate-mac14-arm64@{}"
IS_ENABLED = "import sys; print(any(name.startswith('_fixserve_enabled') for name in sys.modules))"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HOMEBREW_PREFIX", str(tmp_path / "brew"))
    return tmp_path


def states():
    return [app["state"] for app in json.loads(run(FIXSERVE, "list", "--json").stdout)["apps"]]


def is_enabled(python):
    return run(python, "-c", IS_ENABLED).stdout == "True\n"


def test_list_tells_when_an_update_has_brought_another_engine(home):
    first = new_environment(home / ENGINE.format(1))
    assert states() == ["not enabled"]
    run(FIXSERVE, "enable", "--app", "lm-studio", check=True)
    assert (states(), is_enabled(first)) == (["enabled"], True)
    new_environment(home / ENGINE.format(2))
    assert states() == ["enabled", "undone"]
    assert "`fixserve enable --app lm-studio` again" in run(FIXSERVE, "list").stdout
    run(FIXSERVE, "disable", "--app", "lm-studio", check=True)
    assert (states(), is_enabled(first)) == (["not enabled"] * 2, False)


def test_omlx_is_found_under_homebrew(home):
    python = new_environment(home / "brew/opt/omlx/libexec")
    run(FIXSERVE, "enable", "--app", "omlx", check=True)
    assert is_enabled(python)
    shutil.rmtree(site_packages(python) / "_fixserve_enabled")
    assert states() == ["undone"]


def test_a_signed_bundle_is_not_changed(home):
    folder = home / "Applications/oMLX.app/Contents/Resources/Python/cpython-3.11"
    python, other = new_environment(folder), new_environment(home / "other")
    for settings in (folder / "pyvenv.cfg", home / "other/pyvenv.cfg"):  # to read the user's site
        write(settings, settings.read_text().replace("packages = false", "packages = true"))
    is_enabled(python)
    before = snapshot(home / "Applications")
    run(FIXSERVE, "enable", "--app", "omlx", check=True)
    assert [is_enabled(each) for each in (python, other)] == [True, False]
    assert snapshot(home / "Applications") == before


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--app", "omlx"], "--python PATH"),
        (["--app", "ollama"], "Choose from omlx, lm-studio"),
        (["--app", "omlx", "--python", Path(sys.executable)], "Give one"),
    ],
)
def test_an_app_that_cannot_be_found_gets_a_remedy(home, arguments, remedy):
    done = run(FIXSERVE, "enable", *arguments)
    assert done.returncode != 0
    assert remedy in done.stderr
