"""Every case for mlx-vlm."""

from fixserve_compat.mlx_vlm.cases import (
    adapters,
    architectures,
    batches,
    drafts,
    gemma3n,
    library,
    prompt_cache,
    requests,
    serving,
    untrusted,
)

CASES = [
    *batches.CASES,
    *library.CASES,
    *prompt_cache.CASES,
    *serving.CASES,
    *requests.CASES,
    *architectures.CASES,
    *gemma3n.CASES,
    *drafts.CASES,
    *adapters.CASES,
    *untrusted.CASES,
]
