"""The real agents at pinned versions, and how each is asked to do one thing and finish."""

import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from fixserve import FixserveError
from fixserve_compat.installs.environments import DEFAULT_PYTHON, install
from fixserve_compat.installs.store import cached

_NODE = "node@22.24.0"  # pi and Codex start through it
_AIDER = "aider-chat==0.86.2"


@dataclass(frozen=True)
class Program:
    """An agent's package, and the `arguments` that come before its task.

    Its `tool` runs a shell command, which is passed as `parameter`. With the further arguments
    `going_on`, it takes up its last conversation.
    """

    package: str
    arguments: tuple[str, ...]
    tool: str = ""
    parameter: str = "command"
    variables: dict[str, str] = field(default_factory=dict)
    going_on: tuple[str, ...] = ("--continue",)


_OPENCODE_OFF = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
_CODEX_OFF = ("-c", "analytics.enabled=false", "-c", "check_for_update_on_startup=false")
_AIDER_OFF = ("--no-check-update", "--no-analytics", "--no-show-release-notes", "--no-git")
PROGRAMS = {
    "claude": Program(
        "@anthropic-ai/claude-code@2.1.358", ("--allowedTools", "Bash,Write", "-p"), "Bash"
    ),
    "codex": Program(
        "@openai/codex@0.177.3",
        (*_CODEX_OFF, "exec", "--skip-git-repo-check", "-s", "workspace-write"),
        "exec_command",
        "cmd",
        going_on=("resume", "--last"),
    ),
    "opencode": Program(
        "opencode-ai@1.19.5",
        ("run", "--pure"),
        "bash",
        variables={f"OPENCODE_DISABLE_{name}": "1" for name in _OPENCODE_OFF},
    ),
    "pi": Program(
        "@mariozechner/pi-coding-agent@0.73.1", ("-p",), "bash", variables={"PI_OFFLINE": "1"}
    ),
    "qwen-code": Program(
        "@qwen-code/qwen-code@0.24.4", ("--approval-mode", "yolo"), "run_shell_command"
    ),
    "aider": Program(
        _AIDER,
        (*_AIDER_OFF, "--yes-always", "--restore-chat-history", "--message"),
        going_on=(),
        variables={"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
    ),
}


def folders_with(agent: str) -> list[Path]:
    """Return the folders that PATH needs for an agent, which is installed on first use."""
    if agent == "aider":
        python = min(DEFAULT_PYTHON, "3.12")  # the newest that it runs on
        return [Path(install("aider", pip=(_AIDER,), python=python)).parent]
    return npm_folders_with(PROGRAMS[agent].package)


def npm_folders_with(package: str) -> list[Path]:
    """Return the folders that PATH needs for a package of npm's, and for Node.js itself."""
    return [_from_npm(each) for each in (package, _NODE)]


def _from_npm(package: str) -> Path:
    def fill(folder: Path) -> None:
        npm = shutil.which("npm")
        if npm is None:
            raise FixserveError("The agents come from npm, which is not on PATH. Install Node.js.")
        command = [npm, "install", "--no-audit", "--no-fund", "--prefix", str(folder), package]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise FixserveError(f"npm could not install {package}:\n{done.stderr[-600:]}")

    return cached(package.lstrip("@"), package, fill) / "node_modules" / ".bin"
