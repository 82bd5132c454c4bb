"""The built-in plugin. It loads through the same entry point as any other."""

from dataclasses import replace

from fixserve import Fix, Server, hookimpl
from fixserve_patches.llama_cpp import catalog as llama_cpp
from fixserve_patches.llama_server import catalog as llama_server
from fixserve_patches.lm_studio import catalog as lm_studio
from fixserve_patches.mlx_lm import catalog as mlx_lm
from fixserve_patches.mlx_vlm import catalog as mlx_vlm
from fixserve_patches.omlx import catalog as omlx

_CATALOGS = (mlx_lm, mlx_vlm, llama_cpp, llama_server, omlx, lm_studio)
# These add a feature, save time or reword a request or a reply. Every other fix is a guard: it
# prevents a crash, a wrong answer or a leak, and so a folder's fixserve.toml cannot turn it off.
_CONVENIENCES = {
    "agent-notices",
    "billing-line",
    "block-bytes",
    "cached-compaction",
    "cached-tokens",
    "chat-history",
    "checkpoint-rescue",
    "choices",
    "deferred-tools",
    "disk-cache",
    "fair-prefill",
    "joinable-streams",
    "keep-alive",
    "messages-api",
    "model-list",
    "model-names",
    "model-swap",
    "penalty-window",
    "prefix-cache",
    "prompt-drafts",
    "ram-cache",
    "read-ahead",
    "responses-api",
    "shared-prefix",
}


@hookimpl
def fixserve_servers() -> list[Server]:
    return [catalog.SERVER for catalog in _CATALOGS]


@hookimpl
def fixserve_fixes() -> list[Fix]:
    fixes = (fix for catalog in _CATALOGS for fix in catalog.FIXES)
    return [replace(fix, is_guard=fix.is_guard or fix.name not in _CONVENIENCES) for fix in fixes]
