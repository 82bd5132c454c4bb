"""The server and its fixes."""

from fixserve import Server, Wrap, private_socket, progress
from fixserve_patches.gateway.catalog import fixes_of, own_fixes, responses_api
from fixserve_patches.mlx.installation import check_back_end, install_command
from fixserve_patches.mlx_lm.adapter import generation, http
from fixserve_patches.mlx_lm.adapter.upstream import NAME

SERVER = Server(
    name=NAME,
    distribution="mlx-lm",
    package="mlx_lm",
    launch=("-m", "mlx_lm", "server"),
    commands=("mlx_lm.server", "mlx_lm"),
    install_command=install_command("mlx-lm"),
    check_installation=check_back_end,
    backend="fixserve_patches.mlx_lm.backend:MlxLm",
    oldest="0.30.7",
    newest_tested="0.32.2",
    wraps=http.WRAPS,
    optional_wraps=http.OPTIONAL_WRAPS,
    gateway_wraps=(
        private_socket.FOR_HTTP_SERVER,
        Wrap("mlx.core:eval", progress.step),  # each part of a prefill, on every path
        generation.advancing(progress.computing),
        generation.streaming(progress.generating),
    ),
)

FIXES = fixes_of(
    NAME,
    """request-checks settle-caches safe-trim draft-rollback draft-cache-split token-buffer-seed
    cache-merge-guard draft-cache-key exact-cache-hit checkpoint-rescue kv-bits-layers
    sequence-settings gemma3n-batches prefill-alone unpadded-prefill own-top-logprobs
    additive-penalties xtc-tokens fresh-randomness default-adapter adapter-cache untrusted-code
    model-swap batch-probe graceful-decode token-int32 cached-tokens chat-history context-limit
    joinable-streams model-names model-list failed-start stop-strings tool-calls constraints
    disk-cache memory-budget abandoned-requests chunked-cache nul-characters""",
    *own_fixes(NAME, "messages-api"),
    responses_api(NAME),
)
