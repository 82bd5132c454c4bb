"""The server and its fixes."""

from fixserve import Server, Wrap, private_socket, progress
from fixserve_patches.gateway.catalog import fixes_of, own_fixes
from fixserve_patches.mlx.installation import check_back_end, install_command
from fixserve_patches.mlx_vlm.adapter import generation, http, journal, upstream

SERVER = Server(
    name=upstream.NAME,
    distribution="mlx-vlm",
    package="mlx_vlm",
    serving_module=upstream.SERVER,
    launch=("-m", upstream.SERVER),
    commands=("mlx_vlm.server",),
    install_command=install_command("mlx-vlm"),
    check_installation=check_back_end,
    backend="fixserve_patches.mlx_vlm.backend:MlxVlm",
    oldest="0.4.3",
    newest_tested="0.8.6",
    wraps=http.WRAPS,
    optional_wraps=journal.WRAPS,
    gateway_wraps=(
        private_socket.FOR_UVICORN,
        Wrap("mlx.core:eval", progress.step),  # each part of a prefill, on every path
        *(at(progress.computing) for at in (*generation.HANDING_OUT, generation.only_prefilling)),
        generation.generating(progress.generating),
    ),
)

FIXES = fixes_of(
    upstream.NAME,
    """settle-caches cache-sizes cache-merge-guard gemma4-rows batch-padding own-prefill
    sequence-settings token-buffer-seed token-int32 stop-sequences batch-probe fresh-randomness
    draft-settings shared-batch graceful-decode request-checks untrusted-code model-swap
    default-adapter image-guard stop-strings chat-history context-limit joinable-streams
    model-names model-list tool-calls constraints private-requests media-cache disk-cache
    memory-budget abandoned-requests chunked-cache gemma3n-positions""",
    *own_fixes(upstream.NAME, "messages-api responses-api prefix-cache"),
    with_tools=upstream.STAGED,
    api_state="fixserve_patches.mlx_vlm.api_state:RuntimeSettings",
)
