"""How much memory a server holds, and how much it has computed."""

import psutil

from fixserve_compat.live import LiveServer


def megabytes(server: LiveServer) -> float:
    """Resident memory, with that of a gateway's child and of a router's models."""
    return float(sum(process.memory_info().rss for process in _family(server)) / 1e6)


def cpu_seconds(server: LiveServer) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in _family(server)))


def _family(server: LiveServer) -> list[psutil.Process]:
    assert server.process is not None
    own = psutil.Process(server.process.pid)
    return [own, *own.children(recursive=True)]
