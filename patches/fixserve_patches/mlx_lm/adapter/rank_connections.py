"""Connects the ranks of one server through sockets of their own, beside MLX's connection.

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

from fixserve.records import logger
from fixserve_patches.mlx.adapter.core import mx

PATIENCE_SECONDS = 10.0
# The exit status of a rank that is to be started again with the others.
OUT_OF_STEP = 75

# The address at which the first rank listens, and the secret that the others must send there.
_Invitation = tuple[tuple[str, int], bytes]


def leave(reason: str, status: int = OUT_OF_STEP) -> NoReturn:
    """Log the reason, and end this rank at once."""
    logger.error("fixserve: this rank ends, because %s.", reason)
    os._exit(status)


class Peers:
    """The other ranks. The first has a connection to each of them, and they have one to it."""

    def __init__(self, rank: int, connections: list[socket.socket]) -> None:
        self._rank = rank
        self._connections = connections
        self._inbox: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        for connection in connections:
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            threading.Thread(target=self._listen, args=(connection,), daemon=True).start()

    def gather(
        self, topic: str, value: Any = None, patience: float = PATIENCE_SECONDS
    ) -> list[Any]:
        """Return every rank's value, in their order. End this rank unless all name this topic."""
        messages = [[self._rank, topic, value]]
        try:
            if self._rank == 0:
                messages += [self._inbox.get(timeout=patience)[0] for _ in self._connections]
                self._send(messages)
            else:
                self._send(messages)
                messages = self._inbox.get(timeout=patience)
        except queue.Empty:
            leave(f"no other rank has come to {topic} within {patience:g} s")
        if any(their_topic != topic for _, their_topic, _ in messages):
            leave(f"it has come to {topic}, and another rank to something else")
        return [their_value for _, _, their_value in sorted(messages)]

    def _send(self, messages: list[Any]) -> None:
        for connection in self._connections:
            with suppress(OSError):  # its listener will end this rank
                connection.sendall(json.dumps(messages).encode() + b"\n")

    def _listen(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError), connection.makefile("rb") as lines:
            for line in lines:
                self._inbox.put(json.loads(line))
        leave("another rank has ended")


def connect(
    rank: int, broadcast: Callable[[_Invitation | None], _Invitation | None]
) -> Peers | None:
    """Connect all ranks to the first, or return None on all. They must call this together."""
    connections = _open_connections(rank, broadcast)
    has_failed = mx.array(0 if connections else 1)
    if mx.distributed.all_sum(has_failed).item() == 0:
        return Peers(rank, connections)
    for connection in connections:
        connection.close()
    logger.warning(
        "fixserve: the ranks cannot connect to the first, so they take no checkpoints and a "
        "failure on one alone will hang them. Let its firewall accept their connections."
    )
    return None


def _open_connections(
    rank: int, broadcast: Callable[[_Invitation | None], _Invitation | None]
) -> list[socket.socket]:
    """Return this rank's connections, or an empty list if any of them has failed."""
    other_ranks = mx.distributed.init().size() - 1
    listener = None
    invitation = None
    with ExitStack() as stack:
        if rank == 0:
            with suppress(OSError, ValueError, LookupError):
                listener = stack.enter_context(socket.create_server((_own_host(), 0)))
                invitation = (listener.getsockname()[:2], secrets.token_bytes(32))
        invitation = broadcast(invitation)
        if invitation is None:
            return []
        address, secret = invitation
        with suppress(OSError):
            return _accept(listener, secret, other_ranks) if listener else [_dial(address, secret)]
    return []


def _own_host() -> str:
    """Return the address at which mlx.launch has the others reach the first rank."""
    hostfile = os.environ.get("MLX_HOSTFILE")
    if hostfile:
        addresses_by_rank = json.loads(Path(hostfile).read_text())
        return str(addresses_by_rank[0][0].rpartition(":")[0])
    coordinator = os.environ.get("MLX_JACCL_COORDINATOR", "")
    return coordinator.rpartition(":")[0] or os.environ.get("NCCL_HOST_IP") or socket.gethostname()


def _accept(listener: socket.socket, secret: bytes, count: int) -> list[socket.socket]:
    """Return the first `count` connections that send the secret."""
    listener.settimeout(PATIENCE_SECONDS)
    connections: list[socket.socket] = []
    while len(connections) < count:
        connection, _ = listener.accept()
        connection.settimeout(1)
        with suppress(OSError):
            if secrets.compare_digest(connection.recv(len(secret)), secret):
                connections.append(connection)
                continue
        connection.close()
    return connections


def _dial(address: tuple[str, int], secret: bytes) -> socket.socket:
    connection = socket.create_connection(address, PATIENCE_SECONDS)
    connection.sendall(secret)
    return connection
