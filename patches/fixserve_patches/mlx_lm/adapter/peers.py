"""The ranks of one server, and a connection between them beside MLX's own.

MLX pairs the ranks' messages by their order alone. A rank that has failed cannot tell the others
that way, since they would take it for part of an all-reduce. And a rank that waits inside MLX
cannot be interrupted, so ranks that are out of step all end, to be started again together.
"""

import json
import os
import queue
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from fixserve import attached
from fixserve.records import logger
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx_lm.adapter.types import ResponseGenerator, T
from fixserve_patches.mlx_lm.adapter.upstream import RESPONSE_GENERATOR

PATIENCE_SECONDS = 10.0
# The exit status of a rank that is to be started again with the others.
OUT_OF_STEP = 75
RANKS = RESPONSE_GENERATOR.seams("_is_distributed _rank _share_object _share_request")


def leave(reason: str, status: int = OUT_OF_STEP) -> NoReturn:
    logger.error("fixserve: this rank ends, because %s.", reason)
    os._exit(status)


class Peers:
    """The first rank has a link to each of the others, and they have one to it."""

    def __init__(self, rank: int, links: list[socket.socket]) -> None:
        self._rank = rank
        self._links = links
        self._inbox: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        for link in links:
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            threading.Thread(target=self._listen, args=(link,), daemon=True).start()

    def gather(
        self, topic: str, value: Any = None, patience: float = PATIENCE_SECONDS
    ) -> list[Any]:
        """Every rank's value, in their order. It returns only if all have come with this topic."""
        said = [[self._rank, topic, value]]
        try:
            if self._rank:
                self._send(said)
                said = self._inbox.get(timeout=patience)
            else:
                said += [self._inbox.get(timeout=patience)[0] for _ in self._links]
                self._send(said)
        except queue.Empty:
            leave(f"no other rank has come to {topic} within {patience:g} s")
        if any(theirs != topic for _, theirs, _ in said):
            leave(f"it has come to {topic}, and another rank to something else")
        return [value for _, _, value in sorted(said)]

    def _send(self, message: object) -> None:
        for link in self._links:
            with suppress(OSError):  # its listener will end this rank
                link.sendall(json.dumps(message).encode() + b"\n")

    def _listen(self, link: socket.socket) -> None:
        with suppress(OSError, ValueError), link.makefile("rb") as lines:
            for line in lines:
                self._inbox.put(json.loads(line))
        leave("another rank has ended")


def rank_of(server: ResponseGenerator) -> int | None:
    """None for a server that has no other ranks."""
    return server._rank if server._is_distributed else None


def broadcast(server: ResponseGenerator, value: T) -> T:
    """The first rank's value, through MLX. All ranks must call this together."""
    return server._share_object(value)


def broadcast_request(server: ResponseGenerator, request: T) -> T:
    shared: T = server._share_request(request)
    return shared


def without_broadcast(server: ResponseGenerator, receive: Callable[[], T]) -> T:
    """Has the server take a request from its queue, and keep it from the other ranks."""
    server._share_request = lambda request: request
    try:
        return receive()
    finally:
        del server._share_request


def peers_of(server: ResponseGenerator) -> Peers | None:
    """None for a rank that is alone or cannot reach the others. All ranks must ask together."""
    return attached(server, "peers", lambda: _connect(server) if server._is_distributed else None)


def _connect(server: ResponseGenerator) -> Peers | None:
    others, links = mx.distributed.init().size() - 1, list[socket.socket]()
    with ExitStack() as stack:
        invitation, listener = None, None
        if not server._rank:
            with suppress(OSError, ValueError, LookupError):
                listener = stack.enter_context(socket.create_server((_own_host(), 0)))
                invitation = (listener.getsockname()[:2], secrets.token_bytes(32))
        if invitation := broadcast(server, invitation):
            address, secret = invitation
            with suppress(OSError):
                links = _accept(listener, secret, others) if listener else [_dial(address, secret)]
    if mx.distributed.all_sum(mx.array(int(not links))).item() == 0:
        return Peers(server._rank, links)
    for link in links:
        link.close()
    logger.warning(
        "fixserve: the ranks cannot connect to the first, so they take no checkpoints and a "
        "failure on one alone will hang them. Let its firewall accept their connections."
    )
    return None


def _own_host() -> str:
    """The address at which mlx.launch has the others reach the first rank."""
    if hostfile := os.environ.get("MLX_HOSTFILE"):
        return str(json.loads(Path(hostfile).read_text())[0][0].rpartition(":")[0])
    coordinator = os.environ.get("MLX_JACCL_COORDINATOR", "")
    return coordinator.rpartition(":")[0] or os.environ.get("NCCL_HOST_IP") or socket.gethostname()


def _accept(listener: socket.socket, secret: bytes, count: int) -> list[socket.socket]:
    listener.settimeout(PATIENCE_SECONDS)
    links: list[socket.socket] = []
    while len(links) < count:
        link, _ = listener.accept()
        link.settimeout(1)
        with suppress(OSError):
            if secrets.compare_digest(link.recv(len(secret)), secret):
                links.append(link)
                continue
        link.close()
    return links


def _dial(address: tuple[str, int], secret: bytes) -> socket.socket:
    link = socket.create_connection(address, PATIENCE_SECONDS)
    link.sendall(secret)
    return link
