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


def is_numbered(version: str) -> bool:
    """Whether it is from before release numbers, or may be."""
    return not version.startswith("1!")


def is_known(version: str) -> bool:
    return version[:1].isdigit()


def reads_config_files(binary: str) -> bool:
    """Then a bad one stops it. The line that it logs for a good one is often lost at its exit."""
    with TemporaryDirectory() as home:
        Path(home, "llama.cpp").mkdir()
        Path(home, "llama.cpp", "config.ini").write_text("port = none\n")
        return "stoi" in output_of(binary, "--version", XDG_CONFIG_HOME=home)


def output_of(*command: str, **more: str) -> str:
    try:
        done = run(command, stdin=DEVNULL, capture_output=True, timeout=60, env=environ | more)
    except (OSError, TimeoutExpired):
        return ""
    return (done.stdout + done.stderr).decode(errors="replace")


def version_of(binary: str) -> str | None:
    found = re.search(r"^version: ([0-9]+(?:\.[0-9]+)*)", output_of(binary, "--version"), re.M)
    if found and "." in found[1]:
        return f"1!{found[1]}"
    if found and int(found[1]) >= _FIRST_REAL_NUMBER:
        return found[1]
    for package in Path(binary).resolve().parent.parent.glob("conda-meta/llama.cpp-*.json"):
        if (number := package.name.split("-")[1]).isdigit():
            return number
    return None
