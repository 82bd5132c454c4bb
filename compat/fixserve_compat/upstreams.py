"""The upstream releases that the matrix runs on, with the pins that each needs."""

import sys

from fixserve_compat.case import Upstream

_MLX = "mlx[cpu]" if sys.platform == "linux" else "mlx"


def _mlx_lm(version: str, *, mlx: str) -> Upstream:
    return Upstream(
        "mlx-lm",
        version,
        pip=(f"mlx-lm=={version}", f"{_MLX}=={mlx}", "transformers==5.27.1"),
        latest=("mlx-lm", _MLX),
        preload=("numpy", "transformers.models.auto.tokenization_auto"),
    )


UPSTREAMS = (
    _mlx_lm("0.30.7", mlx="0.30.6"),
    _mlx_lm("0.31.1", mlx="0.31.1"),
    _mlx_lm("0.31.2", mlx="0.31.1"),  # with a newer mlx it fails every request
    _mlx_lm("0.31.3", mlx="0.32.5"),
    _mlx_lm("0.32.0", mlx="0.32.5"),
    _mlx_lm("0.32.1", mlx="0.32.5"),
    _mlx_lm("0.32.2", mlx="0.32.5"),
)
