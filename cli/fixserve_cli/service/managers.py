"""Describes a job to launchd on macOS, and to systemd's manager for a user elsewhere."""

import os
import plistlib
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fixserve.host.settings import config_directory

_MARK = "Written by `fixserve service install`."
# A server may have to write its prompt caches before it ends.
_STOPPING_SECONDS = 90
_RESTART_SECONDS = 10


@dataclass(frozen=True)
class Job:
    """A command that is to stay on, with the variables and the folder that it needs."""

    name: str
    command: Sequence[str]
    variables: Mapping[str, str]
    folder: Path


class Manager(ABC):
    """A system's manager of services. Each job has a file in `folder`, named as `pattern` is."""

    folder: Path
    pattern: str

    def path_of(self, name: str) -> Path:
        return self.folder / self.pattern.format(name)

    def is_ours(self, path: Path) -> bool:
        """Return whether fixserve has written this file."""
        return _MARK.encode() in path.read_bytes()

    def installed(self) -> list[str]:
        """Return the names of the jobs that fixserve has written."""
        prefix, _, suffix = self.pattern.partition("{}")
        paths = filter(self.is_ours, self.folder.glob(self.pattern.format("*")))
        return sorted(path.name.removeprefix(prefix).removesuffix(suffix) for path in paths)

    def files_of(self, name: str) -> list[Path]:
        """Return all that has to go with a job."""
        return [self.path_of(name)]

    def prepare(self, job: Job) -> None:  # noqa: B027
        """Make what a job needs beside its file."""

    @abstractmethod
    def render(self, job: Job) -> bytes: ...
    @abstractmethod
    def start_command(self, name: str, may_be_running: bool) -> str: ...
    @abstractmethod
    def stop_command(self, name: str) -> str: ...
    @abstractmethod
    def log_hint(self, name: str) -> str: ...


class Launchd(Manager):
    """Runs a job as an agent of the user's login, which is what may use the GPU."""

    pattern = "fixserve.{}.plist"

    def __init__(self) -> None:
        self.folder = Path.home() / "Library" / "LaunchAgents"
        self._logs = Path.home() / "Library" / "Logs" / "fixserve"
        self._domain = f"gui/{os.getuid()}"

    def prepare(self, job: Job) -> None:
        self._logs.mkdir(0o700, parents=True, exist_ok=True)

    def render(self, job: Job) -> bytes:
        log = self.log_hint(job.name)
        described = {
            "Comment": _MARK,
            "Label": f"fixserve.{job.name}",
            "ProgramArguments": list(job.command),
            "EnvironmentVariables": dict(job.variables),
            "WorkingDirectory": str(job.folder),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ThrottleInterval": _RESTART_SECONDS,
            "ExitTimeOut": _STOPPING_SECONDS,
            "ProcessType": "Interactive",  # any other is given less of the CPU and the disk
            "StandardOutPath": log,
            "StandardErrorPath": log,
        }
        return plistlib.dumps(described)

    def start_command(self, name: str, may_be_running: bool) -> str:
        start = f"launchctl bootstrap {self._domain} {shlex.quote(str(self.path_of(name)))}"
        return f"{self.stop_command(name)}; {start}" if may_be_running else start

    def stop_command(self, name: str) -> str:
        return f"launchctl bootout {self._domain}/fixserve.{name}"

    def log_hint(self, name: str) -> str:
        return str(self._logs / f"{name}.log")


class Systemd(Manager):
    """Runs a job as a unit of the user's own manager."""

    pattern = "fixserve-{}.service"

    def __init__(self) -> None:
        self.folder = config_directory().parent / "systemd" / "user"

    def files_of(self, name: str) -> list[Path]:
        path = self.path_of(name)
        return [path, self.folder / "default.target.wants" / path.name]

    def render(self, job: Job) -> bytes:
        program, *arguments = job.command
        words = [_quoted(program), *(_quoted(word.replace("$", "$$")) for word in arguments)]
        lines = [
            f"# {_MARK}",
            "[Unit]",
            f"Description=fixserve {job.name}",
            "",
            "[Service]",
            f"ExecStart={' '.join(words)}",
            # The slash keeps a space or a backslash at the end of its name.
            f"WorkingDirectory={os.path.join(job.folder, '').replace('%', '%%')}",
            *(f"Environment={_quoted(f'{key}={value}')}" for key, value in job.variables.items()),
            "Restart=on-failure",
            f"RestartSec={_RESTART_SECONDS}",
            "# The gateway alone gets SIGTERM, so that it can have its server save the caches.",
            "KillMode=mixed",
            f"TimeoutStopSec={_STOPPING_SECONDS}",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return os.fsencode("\n".join(lines) + "\n")

    def start_command(self, name: str, may_be_running: bool) -> str:
        unit = self.path_of(name).name
        steps = ["daemon-reload", f"enable {unit}", f"restart {unit}"]
        return " && ".join(f"systemctl --user {step}" for step in steps)

    def stop_command(self, name: str) -> str:
        return f"systemctl --user stop {self.path_of(name).name} && systemctl --user daemon-reload"

    def log_hint(self, name: str) -> str:
        return f"journalctl --user -u {self.path_of(name).name}"


def _quoted(text: str) -> str:
    """Return a text as one word of a unit file, in which nothing is expanded."""
    escapes = {"\\": "\\\\", '"': '\\"', "%": "%%", "\n": "\\n", "\r": "\\r"}
    return '"' + text.translate(str.maketrans(escapes)) + '"'


def manager() -> Manager:
    """Return the manager of services that this system has."""
    return Launchd() if sys.platform == "darwin" else Systemd()
