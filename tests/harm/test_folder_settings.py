"""A fixserve.toml that comes with a folder cannot undo what protects its user."""

import os
import re

import pytest
from support import FIXSERVE, ROOT, new_environment, run, started, write

from fixserve import FixserveError
from fixserve.host.activation import check_setup
from fixserve.host.settings import Settings, load_settings
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.workloads.requests import words
from fixserve_compat.workloads.untrusted import has_run, with_code

# The last release that runs the code of any model that a request names.
RUNS_ANY_CODE = "0.31.3"
LLAMA = "from mlx_lm.models.llama import Model, ModelArgs\n"


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Writes the user's file and that of the current folder, and returns their paths."""
    monkeypatch.delenv("FIXSERVE_DISK_CACHE_BYTES")
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def write_both(users, folders):
        own = write(tmp_path / "config/fixserve/fixserve.toml", users)
        return own, write(folder / "fixserve.toml", folders)

    return write_both


def test_a_folders_file_is_laid_over_the_users(files):
    files("disk_cache_bytes = 0\npenalty_window = 1\nalias = ['a']", "penalty_window = 2")
    assert load_settings() == Settings(disk_cache_bytes=0, penalty_window=2, alias=("a",))


@pytest.mark.parametrize(
    ("users", "folders", "harm"),
    [
        ("", "disable = ['untrusted-code']", "turn off the guard untrusted-code"),
        ("", "disable = ['mlx-vlm.untr*']", "turn off the guard untrusted-code"),
        ("", "disable = '*'", "turn off the guard"),
        ("", "disable = ['supervision']", "turn off the guard supervision"),
        ("", "only = ['model-swap']", "turn off the guard"),
        ("", "in_process = true", "turn off the gateway"),
        ("strict = true", "strict = false", "turn off strict mode"),
        ("", "disk_cache_bytes = '1MB'", "change the disk cache"),
        ("", "disk_cache_bytes = 0", "change the disk cache"),
        ("disk_cache_bytes = 0", "disk_cache_bytes = '1GB'", "change the disk cache"),
        ("", "disable = ['disk-cache']", "change the disk cache"),
        ("disable = ['disk-cache']", "disable = ['model-swap']", "change the disk cache"),
        ("only = ['untrusted-code']", "only = []", "change the disk cache"),
    ],
)
def test_a_harmful_key_is_an_error_until_the_file_is_named(files, registry, users, folders, harm):
    _, path = files(users, folders)
    key = folders.split()[0]
    with pytest.raises(FixserveError, match=f"{key} in {path} would {harm}.* --config "):
        check_setup(registry, load_settings())
    check_setup(registry, load_settings(config=path))


def test_a_folder_may_repeat_the_users_choices_and_turn_off_what_the_docs_list(files, registry):
    page = (ROOT / "docs/settings.md").read_text()
    listed = re.findall("`(.+?)`", page.partition("is a guard but these:")[2].partition("\n\n")[0])
    assert set(listed) == {fix.name for fix in registry.fixes.values() if not fix.is_guard}
    disk_caches = [fix for fix in registry.fixes.values() if fix.name == "disk-cache"]
    for_disk = {name.partition(".")[2] for fix in disk_caches for name in (fix.id, *fix.requires)}
    may_go = [fix for fix in registry.fixes.values() if not (fix.is_guard or fix.name in for_disk)]
    names = ["untrusted-code", *(fix.id for fix in may_go)]
    own = "in_process = true\ndisk_cache_bytes = 0\n"
    files(own + "disable = ['untrusted-code']", f"{own}disable = {names}")
    check_setup(registry, settings := load_settings())
    assert settings.disable == tuple(names)


@pytest.mark.parametrize("name", ["messages-api", "responses-api"])
def test_a_folder_may_not_open_llama_servers_own_unguarded_routes(files, registry, name):
    files("", f"disable = ['llama-server.{name}']")
    with pytest.raises(FixserveError, match=f"would turn off the guard {name}"):
        check_setup(registry, load_settings())


def test_the_users_file_is_trusted_in_its_own_folder(files, registry):
    own, _ = files("disable = ['untrusted-code']", "")
    os.chdir(own.parent)
    check_setup(registry, settings := load_settings())
    assert settings.files_notice() == [f"fixserve: read settings from {own}"]


def test_a_folder_cannot_start_a_server_without_its_guard(files, testbed):
    _, path = files("", "disable = ['untrusted-code']")
    python = testbed().environment.python
    done = run(FIXSERVE, "--python", python, "mlx-lm", "--help")
    assert done.returncode == 2
    assert f"disable in {path}" in done.stderr
    assert "--config" in done.stderr


def test_the_users_choice_of_no_disk_cache_holds_in_a_folder_with_a_file(files, labs):
    own, folders = files("disk_cache_bytes = 0", "penalty_window = 64")
    lab = labs("mlx-lm")
    command = (FIXSERVE, "--python", lab.environment.python, "mlx-lm")
    with started(folders.parent, *command, "--model", tiny_model(lab, "dense")) as server:
        assert server.complete(words(400), max_tokens=2).ok
        server.process.terminate()
        server.process.wait(60)
        log = server.process.log()
    assert [path for path in (folders.parent / "cache").rglob("*") if path.is_file()] == []
    assert re.findall("read settings from (.*)", log) == [str(own), str(folders)]


@pytest.mark.full
@pytest.mark.parametrize("content", ["disable = ['untrusted-code']", "not TOML"])
def test_in_an_enabled_environment_a_folder_cannot_let_a_models_code_run(
    files, labs, tmp_path, content
):
    lab = labs("mlx-lm", RUNS_ANY_CODE, bare=True)
    model = tiny_model(lab, "dense")
    foreign = with_code(model, tmp_path / "foreign", "config.json", {"model_file": "own.py"}, LLAMA)
    python = new_environment(tmp_path / "server", lab.environment.python)
    run(FIXSERVE, "enable", "--python", python, check=True)
    _, path = files("", content)
    with started(path.parent, python, "-m", "mlx_lm", "server", "--model", model) as server:
        reply = server.complete("Hi", max_tokens=1, model=str(foreign))
        assert (reply.status, has_run(foreign)) == (403, False)
        assert "fixserve.toml is not used" in server.process.log()
