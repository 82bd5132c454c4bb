"""Starts mlx-lm's server on a tiny model."""

from contextlib import AbstractContextManager
from typing import Any

from fixserve_compat import Lab, LiveServer
from fixserve_compat.mlx_lm.models import tiny_model

# What a request needs in order to take each of the server's two paths.
PATHS: dict[str, dict[str, Any]] = {"batch": {}, "single": {"seed": 1}}


def serve(
    lab: Lab, *flags: object, kind: str = "dense", **options: Any
) -> AbstractContextManager[LiveServer]:
    return lab.serve("--model", tiny_model(lab, kind), *flags, **options)
