"""Every case for mlx-vlm."""

from fixserve_compat.mlx_vlm.cases import (
    adapters,
    architectures,
    batches,
    library,
    requests,
    serving,
    untrusted,
)

CASES = [
    *batches.CASES,
    *library.CASES,
    *serving.CASES,
    *requests.CASES,
    *architectures.CASES,
    *adapters.CASES,
    *untrusted.CASES,
]
