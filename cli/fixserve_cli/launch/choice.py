"""Chooses the server for a model, and the context for an agent on this machine."""

import sys
from bisect import bisect_right

from fixserve import FixserveError, Server
from fixserve.errors import readable_size
from fixserve.host.discovery import find_servers
from fixserve.host.native import find_binary
from fixserve.host.settings import Settings
from fixserve_cli.connect.agents import Agent
from fixserve_cli.context import Invocation
from fixserve_cli.launch.models import Kind, ModelSource
from fixserve_patches.shared.gguf.key_table import read_keys
from fixserve_patches.shared.gguf.model_state import VALUE_BYTES, Cache, ModelState
from fixserve_patches.shared.memory.budget import machine_memory

SERVERS = ("mlx-lm", "mlx-vlm", "llama-server", "llama-cpp")
# The first of these that is installed serves a model.
_SUITED: dict[Kind, tuple[str, ...]] = {
    "mlx": ("mlx-lm", "mlx-vlm"),
    "vision": ("mlx-vlm",),
    "gguf": ("llama-server", "llama-cpp"),
}
_KINDS = {"mlx": "an MLX model", "vision": "a vision model for MLX", "gguf": "a GGUF"}
# Metal recommends at least this share of a Mac's memory for the GPU. The rest is for all else.
_COMFORTABLE_SHARE = 2 / 3
_LARGEST_SHARE = 0.9
_WORKSPACE_BYTES = 10**9
_CONTEXT_STEP = 1024
_SMALLEST_CONTEXT = 4096
_KV_CACHE = Cache((VALUE_BYTES["f16"], VALUE_BYTES["f16"]), 512, spare_rows=True, sequences=4)


def choose_server(invocation: Invocation, source: ModelSource, wanted: str | None) -> str:
    """Return the name of an installed server that takes the model."""
    suited = _SUITED[source.kind]
    kind = f"{source.name} is {_KINDS[source.kind]}"
    if wanted and (source.kind == "gguf") != (wanted in _SUITED["gguf"]):
        raise FixserveError(f"{kind}, which {wanted} cannot load. Take --server {suited[0]}.")
    servers = [invocation.registry.servers[name] for name in ([wanted] if wanted else suited)]
    for server in servers:
        if _is_installed(invocation, server):
            return server.name
    first = servers[0]
    option = "--binary" if first.program else "--python"
    lines = [
        f"{kind}, and {first.name} was not found.",
        f"Install it: {first.install_command}",
        f"Or say where it is: fixserve {option} PATH launch ...",
    ]
    if source.kind == "vision" and not wanted:
        lines.append("mlx-lm serves the text of many such models: add --server mlx-lm.")
    raise FixserveError("\n".join(lines))


def _is_installed(invocation: Invocation, server: Server) -> bool:
    if server.program:
        is_another_named = invocation.python_option and not invocation.binary
        other = invocation.registry.servers["llama-cpp"]
        if is_another_named and _is_installed(invocation, other):
            return False
        return find_binary(server, invocation.binary) is not None
    return server.name in find_servers([server], invocation.chosen_python())


def flags_for(
    server: str, source: ModelSource, agent: Agent, settings: Settings, context: int | None
) -> list[str]:
    """Return the server's own flags for a model that is on this machine."""
    if source.kind != "gguf":  # these take memory as they go, and list the context that fits
        return ["--model", source.repository or str(source.path)]
    context = context or fitting_context(server, source, agent, settings.memory_bytes)
    if server == "llama-server":
        projector = ["--mmproj", str(source.projector)] if source.projector else []
        return ["-m", str(source.path), "-c", str(context), *projector]
    # By default it keeps the logits of every token, and leaves a Mac's GPU unused.
    flags = ["--model", str(source.path), "--n_ctx", str(context), "--logits_all", "false"]
    flags += ["--flash_attn", "true", "--verbose", "false"]
    return [*flags, "--n_gpu_layers", "-1"] if sys.platform == "darwin" else flags


def fitting_context(server: str, source: ModelSource, agent: Agent, budget: int | None) -> int:
    """Return as much as the agent can use and memory holds with ease, and if need be its least."""
    state = ModelState(read_keys(str(source.path)))
    # llama-cpp-python gives a sliding window's layers a row for each token too.
    keeps_all_rows = server == "llama-cpp" and state.window
    cache_bytes = state.whole_bytes if keeps_all_rows else state.sequence_bytes
    fixed = source.nbytes + _WORKSPACE_BYTES

    def most_within(memory: float, tokens: int) -> int:
        tokens = min(tokens, state.trained_context or tokens)
        sizes = [*range(0, tokens, _CONTEXT_STEP), tokens]
        count = bisect_right(sizes, memory, key=lambda size: fixed + cache_bytes(_KV_CACHE, size))
        return sizes[max(count - 1, 0)]

    limit = budget or _LARGEST_SHARE * machine_memory()
    roomy = most_within(budget or _COMFORTABLE_SHARE * machine_memory(), agent.roomy_context)
    context = max(roomy, most_within(limit, agent.least_context))
    if context < min(_SMALLEST_CONTEXT, state.trained_context or _SMALLEST_CONTEXT):
        raise FixserveError(
            f"{source.name} takes {readable_size(source.nbytes)}, which leaves no room for a "
            f"context in {readable_size(limit)}. Take a smaller quantisation. To try it all the "
            "same, as with a GPU that has memory of its own, give --context."
        )
    return context
