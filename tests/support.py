"""Helpers for tests that run real commands."""

import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import cache_from_source
from pathlib import Path

from fixserve.host.interpreter import ask
from fixserve_compat import LiveServer
from fixserve_compat.harness.live import free_port
from fixserve_compat.harness.spawner import THREAD_DIED
from fixserve_compat.installs.environments import uv

ROOT = Path(__file__).parent.parent
FIXSERVE = Path(sys.executable).with_name("fixserve")

# An old release and the newest. `make compat` runs them all.
MLX_LM_RELEASES = os.environ.get("TEST_MLX_LM", "0.30.7 0.32.2").split()
MLX_VLM_RELEASES = os.environ.get("TEST_MLX_VLM", "0.4.3 0.8.6").split()
LLAMA_CPP_RELEASES = os.environ.get("TEST_LLAMA_CPP", "0.3.16 0.3.38").split()
LLAMA_SERVER_RELEASES = os.environ.get("TEST_LLAMA_SERVER", "9222 1!1.0.0").split()

# llama-server twice, since its own APIs differ much between builds.
EVERY_SERVER = ["mlx-lm", "mlx-vlm", "llama-cpp", "llama-server", "llama-server@9222"]


def run(*command, env=None, **options):
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=900,
        **options,
    )


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def site_packages(python):
    return Path(ask(str(python), "import sysconfig; answer = sysconfig.get_path('purelib')"))


def new_environment(folder, like=None):
    """Make an environment that a test may change. It sees the packages of the Python `like`."""
    uv("venv", "--no-project", "--python", str(like or sys.executable), str(folder))
    python = folder / "bin" / "python"
    if like:
        (site_packages(python) / "base.pth").write_text(f"{site_packages(like)}\n")
    return python


def link_with_bytecode(link, source):
    """Link a module or a package to another place, where it then need not be compiled again."""
    link.symlink_to(source)
    if source.is_dir():
        _bytecode_of(source).mkdir(parents=True, exist_ok=True)
    elif source.suffix != ".py":
        return
    _bytecode_of(link).parent.mkdir(parents=True, exist_ok=True)
    _bytecode_of(link).symlink_to(_bytecode_of(source))


def _bytecode_of(path):
    """Return where the tests' processes keep the bytecode of a module, or of a folder."""
    if path.is_dir():
        return Path(cache_from_source(path / "__init__.py")).parent
    return Path(cache_from_source(path))


def snapshot(folder):
    return {
        path: path.read_bytes() if path.is_file() and not path.is_symlink() else None
        for path in folder.rglob("*")
    }


def install_plugin(folder, name, source):
    """Lay out a plugin as an installer does, in a folder to put on PYTHONPATH."""
    write(folder / f"{name}.py", source)
    write(
        folder / f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1"
    )
    write(folder / f"{name}-1.dist-info/entry_points.txt", f"[fixserve]\n{name} = {name}\n")
    return {"PYTHONPATH": str(folder)}


@contextmanager
def started(folder, *command, env=None, ready="/health"):
    """Run a server's real command line, with a free port added."""
    port = free_port()
    log = folder / "server.log"
    own = {"HF_HUB_OFFLINE": "1", "FIXSERVE_CACHE_DIR": str(folder / "cache")}
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            cwd=folder,
            env=os.environ | own | (env or {}),
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    process.log = log.read_text
    process.has_lost_a_thread = lambda: THREAD_DIED in log.read_bytes()
    try:
        server = LiveServer(port, process)
        server.wait_until_ready(ready)
        yield server
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def eventually(condition, seconds=30, pause=0.02):
    """Wait until `condition` gives a true value, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(pause)
    return value


def two_free_ports():
    """Return the first of two free ports, below those that the system hands to connections."""
    while True:
        first = random.SystemRandom().randrange(20_000, 32_000, 2)
        with suppress(OSError), ExitStack() as stack:
            for port in (first, first + 1):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
