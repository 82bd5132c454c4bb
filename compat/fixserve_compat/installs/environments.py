"""Installs each upstream release in an isolated environment."""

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
    """An installed release of a server. For a native server, `python` only starts `binary`."""

    server: Server
    version: str
    python: str
    preload: tuple[str, ...] = ()
    binary: str | None = None


def build(server: Server, upstream: Upstream, python: str = DEFAULT_PYTHON) -> Environment:
    """Return the environment of a release, installing or compiling it if it is not cached."""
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
    """Return the interpreter of a cached environment that holds these requirements."""

    def fill(folder: Path) -> None:
        if conda:
            _install_conda(folder, [f"python {python}.*", *conda])
        else:
            uv("venv", "--no-project", "--python", python, str(folder))
        if pip:
            uv("pip", "install", "--python", _python_in(folder), *pip)
        if complete:
            complete(folder)

    def has_its_python(folder: Path) -> bool:
        return Path(_python_in(folder)).exists()

    recipe += repr((list(pip), list(conda), python, sys.platform, platform.machine()))
    return _python_in(cached(name, recipe, fill, has_its_python))


def existing(server: Server, python: str | None, binary: str | None) -> Environment | None:
    """Return the user's own install, if it is of this server. Nothing is installed into it."""
    path = find_binary(server, binary) if server.program and binary else None
    if path:
        version = binary_version(server, path)
        if version == UNKNOWN_VERSION:
            version = server.newest_tested or server.oldest
        return Environment(server, version, sys.executable, binary=path)
    if not python:
        return None
    found = installed_versions(python, [server]).get(server.name)
    return Environment(server, found, python) if found else None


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
    """Run uv with these arguments, and return its output."""
    done = subprocess.run(
        [_uv_program(), "--quiet", *arguments], input=stdin, capture_output=True, text=True
    )
    if done.returncode != 0:
        remedy = "Check the network and the pins, then run the command again."
        raise FixserveError(f"uv {' '.join(arguments)} failed:\n{done.stderr.strip()}\n{remedy}")
    return done.stdout


def _uv_program() -> str:
    """Return the path of uv. Only the proofs need it, so a plain install fetches it on demand."""

    def fill(folder: Path) -> None:
        make_environment = [sys.executable, "-I", "-m", "venv", str(folder)]
        install_uv = [_python_in(folder), "-I", "-m", "pip", "install", "uv>=0.8"]
        for command in (make_environment, install_uv):
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode != 0:
                cause = (done.stdout + done.stderr).strip()[-600:]
                raise FixserveError(f"Cannot fetch uv:\n{cause}\nInstall it, and put it on PATH.")

    places = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return shutil.which("uv", path=places) or str(cached("uv", "", fill) / "bin" / "uv")


def _python_in(folder: Path) -> str:
    return str(folder / "bin" / "python")


def _install_conda(folder: Path, specs: list[str]) -> None:
    """Install packages from conda-forge into `folder`."""
    # py-rattler is as large as all the rest of fixserve, so it is fetched only when it is needed.
    python = install("rattler", pip=("py-rattler>=0.15",))
    command = [python, "-I", str(Path(__file__).with_name("conda_forge.py")), str(folder), *specs]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        cause = done.stderr.strip()[-600:] or f"exit status {done.returncode}"
        message = f"conda-forge cannot supply {specs}: {cause}. Check the network and the pins."
        raise FixserveError(message)
