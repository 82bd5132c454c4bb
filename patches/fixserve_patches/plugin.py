"""The built-in plugin. It loads through the same entry point as any other."""

from fixserve import Fix, Server, hookimpl
from fixserve_patches.llama_cpp import catalog as llama_cpp
from fixserve_patches.llama_server import catalog as llama_server
from fixserve_patches.mlx_lm import catalog as mlx_lm
from fixserve_patches.mlx_vlm import catalog as mlx_vlm


@hookimpl
def fixserve_servers() -> list[Server]:
    return [mlx_lm.SERVER, mlx_vlm.SERVER, llama_cpp.SERVER, llama_server.SERVER]


@hookimpl
def fixserve_fixes() -> list[Fix]:
    return [*mlx_lm.FIXES, *mlx_vlm.FIXES, *llama_cpp.FIXES, *llama_server.FIXES]
