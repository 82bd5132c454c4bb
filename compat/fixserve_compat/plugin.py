"""The built-in cases and upstreams. Servers load this too, so it imports them only when asked."""

from typing import Any

from fixserve import hookimpl


@hookimpl
def fixserve_upstreams() -> list[Any]:
    from fixserve_compat.installs.upstreams import UPSTREAMS

    return [*UPSTREAMS]


@hookimpl
def fixserve_cases() -> list[Any]:
    from fixserve_compat.agents import cases as agents
    from fixserve_compat.apps import lm_studio, omlx
    from fixserve_compat.llama_cpp import cases as llama_cpp
    from fixserve_compat.llama_server import cases as llama_server
    from fixserve_compat.mlx_lm import cases as mlx_lm
    from fixserve_compat.mlx_vlm import cases as mlx_vlm
    from fixserve_compat.storage import budget, leaving, media, privacy, restarts

    modules = [mlx_lm, mlx_vlm, llama_cpp, llama_server, agents, omlx, lm_studio]
    modules += (restarts, leaving, budget, privacy, media)
    return [case for module in modules for case in module.CASES]
