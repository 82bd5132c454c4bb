"""The built-in cases and upstreams. Servers load this too, so it imports them only when asked."""

from typing import Any

from fixserve import hookimpl


@hookimpl
def fixserve_upstreams() -> list[Any]:
    from fixserve_compat.upstreams import UPSTREAMS

    return [*UPSTREAMS]


@hookimpl
def fixserve_cases() -> list[Any]:
    from fixserve_compat.agents import cases as agents
    from fixserve_compat.llama_cpp import cases as llama_cpp
    from fixserve_compat.llama_server import cases as llama_server
    from fixserve_compat.mlx_lm import cases as mlx_lm
    from fixserve_compat.mlx_vlm import cases as mlx_vlm

    return [*mlx_lm.CASES, *mlx_vlm.CASES, *llama_cpp.CASES, *llama_server.CASES, *agents.CASES]
