"""The built-in plugin. It loads through the same entry point as any other."""

from fixserve import Fix, Server, hookimpl
from fixserve_patches.llama_cpp import catalog as llama_cpp
from fixserve_patches.llama_server import catalog as llama_server
from fixserve_patches.lm_studio import catalog as lm_studio
from fixserve_patches.mlx_lm import catalog as mlx_lm
from fixserve_patches.mlx_vlm import catalog as mlx_vlm
from fixserve_patches.omlx import catalog as omlx

_CATALOGS = (mlx_lm, mlx_vlm, llama_cpp, llama_server, omlx, lm_studio)


@hookimpl
def fixserve_servers() -> list[Server]:
    return [catalog.SERVER for catalog in _CATALOGS]


@hookimpl
def fixserve_fixes() -> list[Fix]:
    return [fix for catalog in _CATALOGS for fix in catalog.FIXES]
