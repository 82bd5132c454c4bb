"""`fixserve service` writes files that the system's own parser takes."""

import plistlib
import shutil
import stat
import sys
from pathlib import Path

import pytest
from support import FIXSERVE, run, write

from fixserve_cli.service.managers import Job, Launchd

ODD = 'a "b" \\ 100% $HOME ; é<&>'
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="This needs systemd's own parser.")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def service(*arguments, **options):
    return run(FIXSERVE, "service", *arguments, **options)


def written(home):
    return sorted(path for path in home.rglob("fixserve*") if path.suffix in (".service", ".plist"))


def test_the_key_is_on_no_command_line_and_remove_undoes_install(home):
    command = ("--", "fixserve", "--api-key", "the-key", "mlx-lm", "--model", "M", "--port", "9000")
    done = run(FIXSERVE, "--idle-seconds", 600, "service", "install", *command, cwd=home)
    (path,) = written(home)
    assert ("mlx-lm-9000" in path.name, str(path) in done.stdout) == (True, True)
    assert ("--api-key" in path.read_text(), "the-key" in done.stdout) == (False, False)
    assert all(word in path.read_text() for word in ("the-key", "--idle-seconds", str(FIXSERVE)))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    assert service("install", "--", "llama-server", "-m", "M").returncode == 0
    assert "Give --name one of: llama-server, mlx-lm-9000" in service("remove").stderr
    assert service("remove", *command).returncode == 0
    assert (service("remove").returncode, written(home)) == (0, [])


def test_each_mistake_gets_its_remedy_and_another_file_is_left_alone(home):
    service("install", "--", "mlx-lm")
    (path,) = written(home)
    path.write_text("The user's own.")
    for arguments, words in (
        (("install",), "Give the command after --"),
        (("install", "--", "mlx-lm"), "was not written by fixserve"),
        (("install", "--", "fixserve", "--strict"), "names no server"),
        (("install", "--", "no-such-program"), "There is no program"),
        (("install", "--name", "../x", "--", "mlx-lm"), "cannot name a service"),
        (("install", "--", "mlx-vlm", "a\nb"), "control character"),
        (("remove", "--", "mlx-lm"), "There is none"),
    ):
        done = service(*arguments)
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert [each.read_text() for each in written(home)] == ["The user's own."]


@on_linux
@pytest.mark.full
def test_systemd_reads_every_word_as_it_was_given(home):
    if not shutil.which("systemd-analyze"):  # as in a fresh container
        run("sh", "-c", "apt-get update && apt-get install --yes --no-install-recommends systemd")
    folder = write(home / "my 100% folder/file", "").parent
    variables = {"HF_HOME": ODD}
    service("install", "--", "mlx-lm", "--model", ODD, cwd=folder, env=variables, check=True)
    (path,) = written(home)
    variables = {"XDG_RUNTIME_DIR": str(home), "SYSTEMD_LOG_LEVEL": "warning"}
    checked = run("systemd-analyze", "--user", "--man=no", "verify", path, env=variables)
    assert (checked.returncode, checked.stderr) == (0, "")
    variables["SYSTEMD_LOG_LEVEL"] = "debug"
    parsed = run("systemd-analyze", "--user", "--man=no", "verify", path, env=variables).stdout
    assert f"Environment: HF_HOME={ODD}\n" in parsed
    assert f"WorkingDirectory: {folder}\n" in parsed
    # It quotes the word again for a shell. It makes one dollar sign of two only as it runs the job.
    assert r'mlx-lm --model "a \"b\" \\ 100% \$\$HOME ; é<&>"' in parsed


def test_launchds_file_holds_every_word_as_it_was_given(home):
    job = Job("mlx-lm", ["/bin/fixserve", ODD], {"HF_HOME": ODD}, Path("/my folder"))
    data = Launchd().render(job)
    described = plistlib.loads(data)
    assert (described["ProgramArguments"], described["EnvironmentVariables"]) == (
        job.command,
        job.variables,
    )
    assert Launchd().path_of(job.name) == home / f"Library/LaunchAgents/{described['Label']}.plist"
    if sys.platform == "darwin":
        (home / "job.plist").write_bytes(data)
        assert run("plutil", "-lint", home / "job.plist").returncode == 0
