"""The faults of llama-server."""

from fixserve_compat.llama_server.cases import (
    adapters,
    checkpoints,
    crashes,
    full_cache,
    grammars,
    requests,
)

CASES = [
    *requests.CASES,
    *grammars.CASES,
    *crashes.CASES,
    *full_cache.CASES,
    *checkpoints.CASES,
    *adapters.CASES,
]
