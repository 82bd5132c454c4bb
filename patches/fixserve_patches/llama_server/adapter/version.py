"""Tells the version of a llama-server binary.

Builds were numbered, and later ones have a release number. Those get the epoch `1!`, so that
1!1.0.0 comes after 9222.
"""

import re
from os import environ
from pathlib import Path
from subprocess import DEVNULL, TimeoutExpired, run
from tempfile import TemporaryDirectory

# A build from an archive or a shallow clone calls itself 0 or 1.
_FIRST_REAL_NUMBER = 1000
OLDEST = 8646
# That build has these flags, and 7880 has none of them.
_FLAGS_OF_THE_OLDEST = ("--reasoning-budget-message", "--skip-chat-parsing", "--reuse-port")


def is_numbered(version: str) -> bool:
    """Return whether a version is from before release numbers, or may be."""
    return not version.startswith("1!")


def is_supported(version: str) -> bool:
    """Return whether a version is known to be no older than the oldest supported build."""
    return not is_numbered(version) or (version.isdigit() and int(version) >= OLDEST)


def reads_config_files(binary: str) -> bool:
    """Return whether a binary reads config.ini, by seeing whether a bad one stops it.

    The line that it logs for a good one is often lost at its exit.
    """
    with TemporaryDirectory() as home:
        Path(home, "llama.cpp").mkdir()
        Path(home, "llama.cpp", "config.ini").write_text("port = none\n")
        return "stoi" in output_of(binary, "--version", XDG_CONFIG_HOME=home)


def output_of(*command: str, **more: str) -> str:
    """Return all that a command prints with `more` variables, or nothing if it cannot be run."""
    try:
        done = run(command, stdin=DEVNULL, capture_output=True, timeout=60, env=environ | more)
    except (OSError, TimeoutExpired):
        return ""
    return (done.stdout + done.stderr).decode(errors="replace")


def version_of(binary: str) -> str | None:
    """Return a binary's version, or None if it cannot be told."""
    found = re.search(r"^version: ([0-9]+(?:\.[0-9]+)*)", output_of(binary, "--version"), re.M)
    if found and "." in found[1]:
        return f"1!{found[1]}"
    number = int(found[1]) if found else 0
    if number >= OLDEST:
        return str(number)
    for package in Path(binary).resolve().parent.parent.glob("conda-meta/llama.cpp-*.json"):
        packaged = package.name.split("-")[1]
        if packaged.isdigit():
            return packaged
    if number < _FIRST_REAL_NUMBER:
        return None
    # The number counts the commits that its clone had, so it can be far too low.
    usage = output_of(binary, "--help")
    recent_flags = [flag for flag in _FLAGS_OF_THE_OLDEST if flag in usage]
    return None if len(recent_flags) > 1 else str(number)
