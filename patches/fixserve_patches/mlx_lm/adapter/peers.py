"""Lets the ranks of one server talk to each other, through MLX or through their own connections."""

from collections.abc import Callable
from functools import partial

from fixserve_patches.mlx_lm.adapter.rank_connections import OUT_OF_STEP as OUT_OF_STEP
from fixserve_patches.mlx_lm.adapter.rank_connections import PATIENCE_SECONDS as PATIENCE_SECONDS
from fixserve_patches.mlx_lm.adapter.rank_connections import Peers, connect
from fixserve_patches.mlx_lm.adapter.rank_connections import leave as leave
from fixserve_patches.mlx_lm.adapter.state import server_state
from fixserve_patches.mlx_lm.adapter.types import ResponseGenerator, T
from fixserve_patches.mlx_lm.adapter.upstream import RESPONSE_GENERATOR

RANKS = RESPONSE_GENERATOR.seams("_is_distributed _rank _share_object _share_request")


def rank_of(server: ResponseGenerator) -> int | None:
    """Return the server's rank, or None if it has no other ranks."""
    return server._rank if server._is_distributed else None


def broadcast(server: ResponseGenerator, value: T) -> T:
    """Return the first rank's value, sent through MLX. All ranks must call this together."""
    return server._share_object(value)


def broadcast_request(server: ResponseGenerator, request: T) -> T:
    """Send a queued request to the other ranks, as the server itself does."""
    shared: T = server._share_request(request)
    return shared


def without_broadcast(server: ResponseGenerator, receive: Callable[[], T]) -> T:
    """Have the server take a request from its queue, and keep it from the other ranks."""
    server._share_request = lambda request: request
    try:
        return receive()
    finally:
        del server._share_request


def peers_of(server: ResponseGenerator) -> Peers | None:
    """Return the other ranks, or None if there are none or they cannot be reached.

    The first call connects them, so all ranks must make it together.
    """
    state = server_state(server)
    if server._is_distributed and not state.has_looked_for_peers:
        state.peers = connect(server._rank, partial(broadcast, server))
        state.has_looked_for_peers = True
    return state.peers
