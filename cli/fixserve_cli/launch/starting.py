"""Starts a server in the background, and shows how far it is with loading its model."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from fixserve import FixserveError
from fixserve.errors import printable
from fixserve.gateway.launcher import LOOPBACK
from fixserve.host.settings import cache_directory
from fixserve.journal.remote import DEFAULT_URL, is_ready
from fixserve_cli.context import Invocation
from fixserve_cli.launch import LOG_VARIABLE
from fixserve_cli.launch.models import ModelSource
from fixserve_cli.launch.running_servers import RunningServer, urls_of
from fixserve_cli.launch.users import holding, is_alive, stop_if_last

_POLL_SECONDS = 0.05
_KEPT_SECONDS = 14 * 24 * 3600
_LAST_LINES = 15
# The current folder is the user's project, so Python must not look for modules there.
_RUN_FIXSERVE = (
    "import sys; sys.path[:] = [p for p in sys.path if p]; "
    "from fixserve_cli.main import main; main(sys.argv[2:], 'fixserve')"
)


def log_folder() -> Path:
    """Return the folder for the logs of launched servers."""
    folder = cache_directory() / "logs"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        message = (
            f"Cannot make {folder}: {error.strerror}. Set FIXSERVE_CACHE_DIR to another place."
        )
        raise FixserveError(message) from None
    return folder


def start_server(
    invocation: Invocation, name: str, flags: Sequence[str], stack: ExitStack
) -> RunningServer:
    """Start a server, and return once it listens. It stops after `stack` and any other user."""
    log = _new_log(name)
    descriptor = stack.enter_context(holding(log))
    port = _free_port()
    own_flags = ["--gateway"]
    for flag, value in (("--python", invocation.python_option), ("--binary", invocation.binary)):
        own_flags += [flag, value] if value else []
    address = ["--host", LOOPBACK, "--port", str(port)]
    command = [sys.executable, "-c", _RUN_FIXSERVE, "fixserve", *own_flags, name, *flags, *address]
    with log.open("ab") as output:
        started = subprocess.Popen(
            command,
            env=_variables(invocation, log),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the agent
        )
    server = RunningServer(psutil.Process(started.pid), f"http://{LOOPBACK}:{port}", log)
    stack.callback(started.poll)
    stack.callback(stop_if_last, descriptor, server.process)
    while not _listens(server):
        _wait_a_moment(server)
    return server


def _variables(invocation: Invocation, log: Path) -> dict[str, str]:
    settings = invocation.settings
    variables = {**os.environ, **settings.as_variables(), LOG_VARIABLE: str(log)}
    variables["FIXSERVE_API_KEY"] = settings.api_key or ""
    # To llama-cpp-python these mean more than its flags.
    return {name: value for name, value in variables.items() if name not in ("HOST", "PORT")}


def _new_log(name: str) -> Path:
    folder = log_folder()
    for old in folder.glob("*.log"):
        with suppress(OSError):
            if old.stat().st_mtime < time.time() - _KEPT_SECONDS:
                old.unlink()
    prefix = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-"
    descriptor, path = tempfile.mkstemp(".log", prefix, folder)
    os.close(descriptor)
    return Path(path)


def _free_port() -> int:
    """Return the usual port, at which `fixserve status` looks, or else any that is free."""
    try:
        listener = socket.create_server((LOOPBACK, urlsplit(DEFAULT_URL).port or 0))
    except OSError:
        listener = socket.create_server((LOOPBACK, 0))
    with listener:
        return int(listener.getsockname()[1])


def _listens(server: RunningServer) -> bool:
    with suppress(psutil.Error):
        return server.url in urls_of(server.process)
    return False


def _wait_a_moment(server: RunningServer) -> None:
    """Pause between two looks at a starting server, or raise FixserveError if it has ended."""
    if is_alive(server.process):
        time.sleep(_POLL_SECONDS)
        return
    if server.log is None:
        raise FixserveError(f"The server at {server.url} has ended. See its log.")
    lines = server.log.read_text(errors="replace").splitlines()[-_LAST_LINES:]
    ending = "\n".join(f"  {printable(line)}" for line in lines)
    raise FixserveError(f"The server did not start. Its log, {server.log}, ends with:\n{ending}")


def wait_until_loaded(server: RunningServer, source: ModelSource) -> None:
    """Wait until a server is ready. The progress is its memory beside the size of the weights."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    title = f"Loading {printable(os.path.basename(source.name.rstrip('/')))}"
    if is_ready(server.url):
        return
    if not console.is_terminal:
        console.print(title, markup=False, highlight=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=1)
        size = max(source.nbytes, 1)
        while not is_ready(server.url):
            bar.update(task, completed=min(_memory_of_children(server) / size, 0.99))
            _wait_a_moment(server)


def _memory_of_children(server: RunningServer) -> int:
    with suppress(psutil.Error):
        return sum(each.memory_info().rss for each in server.process.children(recursive=True))
    return 0
