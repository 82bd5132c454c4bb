"""Finds the servers that this user runs under fixserve.

They are known by their processes, so no other user's program on some port is taken for one.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from fixserve import FixserveError
from fixserve.journal.remote import fetch, is_loopback
from fixserve_cli.launch import LOG_VARIABLE
from fixserve_cli.launch.models import ModelSource
from fixserve_patches.mlx.model_names import is_same_model

_MODEL_FLAGS = ("-m", "--model", "-hf", "--hf-repo")
_ANY_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class RunningServer:
    """A server's process and address. It has a `log` if `launch` has started it.

    `model` is the name to ask it for, or None for its own.
    """

    process: psutil.Process
    url: str
    log: Path | None = None
    model: str | None = None


def server_at(url: str) -> RunningServer | None:
    """Return this user's server at an address, if there is one."""
    if not is_loopback(url):
        return None
    port = urlsplit(url).port
    return next((server for server in _own_servers() if urlsplit(server.url).port == port), None)


def server_with(source: ModelSource, key: str | None) -> RunningServer | None:
    """Return a server that was started with this model, or has loaded it since."""
    for server in _own_servers():
        with suppress(psutil.Error):
            if any(_is_it(name, source) for name in _models_named(server.process)):
                return server
        with suppress(FixserveError):
            model = fetch(server.url, "/fixserve/status", key, {"model"})["model"]
            if model and source.kind != "gguf" and _is_it(model["id"], source):
                return replace(server, model=model["id"])
    return None


def _is_it(name: str, source: ModelSource) -> bool:
    if source.repository and name == source.name:
        return True
    return source.path is not None and is_same_model(name, str(source.path))


def _models_named(process: psutil.Process) -> Iterator[str]:
    """Yield the models on a server's command line. A path is made absolute."""
    words = [part for word in process.cmdline() for part in _split_at_equals(word)]
    for flag, value in pairwise(words):
        if flag in _MODEL_FLAGS:
            path = os.path.join(process.cwd(), value)
            yield path if os.path.exists(path) else value


def _split_at_equals(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--") else [word]


def _own_servers() -> Iterator[RunningServer]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().effective == os.geteuid() and _runs_fixserve(process.cmdline()):
                log = process.environ().get(LOG_VARIABLE)
                for url in urls_of(process)[:1]:
                    yield RunningServer(process, url, Path(log) if log else None)


def _runs_fixserve(command: list[str]) -> bool:
    return any(os.path.basename(word) in ("fixserve", "fixserve_cli") for word in command[:4])


def urls_of(process: psutil.Process) -> list[str]:
    """Return the addresses at which a process listens."""
    urls = []
    for connection in process.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr:
            host = _ANY_HOST.get(connection.laddr.ip, connection.laddr.ip)
            urls.append(f"http://{f'[{host}]' if ':' in host else host}:{connection.laddr.port}")
    return sorted(urls)
