"""Real, isolated installs of the upstreams."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fixserve import FixserveError, Server
from fixserve.host.interpreter import installed_versions
from fixserve.host.native import binary_version, find_binary
from fixserve.host.selection import UNKNOWN_VERSION
from fixserve_compat.case import Upstream
from fixserve_compat.installs.store import cached

# The newest mlx-lm needs 3.11, and the oldest mlx has no wheels past 3.13.
_RUNNING = sys.version_info[:2]
DEFAULT_PYTHON = f"3.{_RUNNING[1]}" if (3, 11) <= _RUNNING <= (3, 13) else "3.12"


@dataclass(frozen=True)
class Environment:
    """For a native server, `python` only starts `binary`."""

    server: Server
    version: str
    python: str
    preload: tuple[str, ...] = ()
    binary: str | None = None


def build(server: Server, upstream: Upstream, python: str = DEFAULT_PYTHON) -> Environment:
    if upstream.build is not None:
        return Environment(
            server, upstream.version, sys.executable, (), upstream.build(upstream.pip)
        )
    name = f"{upstream.server}-{upstream.version}"
    interpreter = install(
        name,
        pip=upstream.pip,
        conda=upstream.conda,
        python=python,
        complete=upstream.complete,
        recipe=upstream.recipe,
    )
    binary = str(Path(interpreter).with_name(server.program)) if server.program else None
    return Environment(server, upstream.version, interpreter, tuple(upstream.preload), binary)


def install(
    name: str,
    *,
    pip: Sequence[str] = (),
    conda: Sequence[str] = (),
    python: str = DEFAULT_PYTHON,
    complete: Callable[[Path], None] | None = None,
    recipe: str = "",
) -> str:
    """The interpreter of a cached environment that holds these requirements."""

    def fill(folder: Path) -> None:
        if conda:
            _install_conda(folder, [f"python {python}.*", *conda])
        else:
            uv("venv", "--no-project", "--python", python, str(folder))
        if pip:
            uv("pip", "install", "--python", _python_in(folder), *pip)
        if complete:
            complete(folder)

    recipe += repr((list(pip), list(conda), python, sys.platform, platform.machine()))
    return _python_in(cached(name, recipe, fill, lambda folder: Path(_python_in(folder)).exists()))


def existing(server: Server, python: str | None, binary: str | None) -> Environment | None:
    """The user's own install, if it is of this server. Nothing is installed into it."""
    if server.program and binary and (path := find_binary(server, binary)):
        version = binary_version(server, path)
        assumed = (server.newest_tested or server.oldest) if version == UNKNOWN_VERSION else version
        return Environment(server, assumed, sys.executable, (), path)
    found = installed_versions(python, [server]).get(server.name) if python else None
    return Environment(server, found, python) if python and found else None


def newest_release(server: Server, known: Upstream) -> Upstream:
    """Ask the package index what a fresh install gets today."""
    if known.build is not None:
        version = binary_version(server, known.build(known.latest))
        return replace(known, version=version, pip=known.latest)
    options = ("--no-header", "--no-annotate", "--refresh", "--python-version", DEFAULT_PYTHON)
    pins = uv("pip", "compile", *options, "-", stdin="\n".join(known.latest)).splitlines()
    for pin in map(Requirement, pins):
        if canonicalize_name(pin.name) == canonicalize_name(server.distribution):
            version = next(iter(pin.specifier)).version
            return replace(known, version=version, pip=pins, conda=(), complete=None)
    raise FixserveError(
        f"`latest` of {server.name} does not install {server.distribution}. Add it."
    )


def uv(*arguments: str, stdin: str = "") -> str:
    done = subprocess.run(
        [_uv_program(), "--quiet", *arguments], input=stdin, capture_output=True, text=True
    )
    if done.returncode != 0:
        remedy = "Check the network and the pins, then run the command again."
        raise FixserveError(f"uv {' '.join(arguments)} failed:\n{done.stderr.strip()}\n{remedy}")
    return done.stdout


def _uv_program() -> str:
    """Only the proofs need uv, so a plain install fetches it when it first runs one."""

    def fill(folder: Path) -> None:
        make = [sys.executable, "-I", "-m", "venv", str(folder)]
        for command in (make, [_python_in(folder), "-I", "-m", "pip", "install", "uv>=0.8"]):
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode != 0:
                cause = (done.stdout + done.stderr).strip()[-600:]
                raise FixserveError(f"Cannot fetch uv:\n{cause}\nInstall it, and put it on PATH.")

    places = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return shutil.which("uv", path=places) or str(cached("uv", "", fill) / "bin" / "uv")


def _python_in(folder: Path) -> str:
    return str(folder / "bin" / "python")


def _install_conda(folder: Path, specs: list[str]) -> None:
    """py-rattler is as large as all the rest of fixserve, so it comes only when it is needed."""
    python = install("rattler", pip=("py-rattler>=0.15",))
    command = [python, "-I", str(Path(__file__).with_name("conda_forge.py")), str(folder), *specs]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode != 0:
        cause = done.stderr.strip()[-600:] or f"exit status {done.returncode}"
        message = f"conda-forge cannot supply {specs}: {cause}. Check the network and the pins."
        raise FixserveError(message)
