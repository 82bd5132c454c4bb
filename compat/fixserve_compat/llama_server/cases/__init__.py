"""The faults of llama-server."""

from fixserve_compat.llama_server.cases import (
    adapters,
    checkpoints,
    crashes,
    embeddings,
    full_cache,
    grammars,
    images,
    reporters,
    requests,
    router,
    together,
)

CASES = [
    *requests.CASES,
    *grammars.CASES,
    *crashes.CASES,
    *full_cache.CASES,
    *checkpoints.CASES,
    *adapters.CASES,
    *images.CASES,
    *embeddings.CASES,
    *reporters.CASES,
    *router.CASES,
    *together.CASES,
]
