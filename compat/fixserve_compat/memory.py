"""How much memory a server holds."""

import psutil

from fixserve_compat.live import LiveServer


def megabytes(server: LiveServer) -> float:
    """Resident memory, with that of a gateway's child and of a router's models."""
    assert server.process is not None
    own = psutil.Process(server.process.pid)
    return float(sum(p.memory_info().rss for p in (own, *own.children(recursive=True))) / 1e6)
