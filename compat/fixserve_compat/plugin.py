"""Offers the built-in cases and upstream releases.

Servers load this module too, so it imports them only when they are asked for.
"""

from typing import Any

from fixserve import hookimpl


@hookimpl
def fixserve_upstreams() -> list[Any]:
    from fixserve_compat.installs.upstreams import UPSTREAMS

    return list(UPSTREAMS)


@hookimpl
def fixserve_cases() -> list[Any]:
    from fixserve_compat.agents import cases as agents
    from fixserve_compat.apps import lm_studio, omlx
    from fixserve_compat.llama_cpp import cases as llama_cpp
    from fixserve_compat.llama_server import cases as llama_server
    from fixserve_compat.mlx_lm import cases as mlx_lm
    from fixserve_compat.mlx_vlm import cases as mlx_vlm
    from fixserve_compat.storage import budget, leaving, media, privacy, restarts

    of_servers = [mlx_lm, mlx_vlm, llama_cpp, llama_server, agents, omlx, lm_studio]
    of_storage = [restarts, leaving, budget, privacy, media]
    return [case for module in of_servers + of_storage for case in module.CASES]
