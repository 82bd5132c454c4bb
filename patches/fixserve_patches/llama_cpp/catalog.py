"""The server and its fixes."""

from fixserve import Server, private_socket, progress
from fixserve_patches.gateway.catalog import fixes_of, own_fixes, responses_api
from fixserve_patches.llama_cpp.adapter import http, upstream

SERVER = Server(
    name=upstream.NAME,
    distribution="llama-cpp-python",
    package="llama_cpp",
    serving_module=upstream.APP.path,
    launch=("-m", "llama_cpp.server"),
    # It has no command, so it cannot be a tool of its own.
    install_command="uv tool install '.[llama-cpp]' (in fixserve's folder)",
    backend="fixserve_patches.llama_cpp.backend:LlamaCpp",
    oldest="0.3.16",
    newest_tested="0.3.38",
    wraps=http.WRAPS,
    gateway_wraps=(
        private_socket.FOR_UVICORN,
        upstream.decoding(progress.step),
        upstream.generating(progress.generating),
        upstream.embedding(progress.computing),
    ),
)

FIXES = fixes_of(
    upstream.NAME,
    """graceful-decode checkpoint-rescue token-int32 grammar-guard cached-tokens adapter-cache
    fresh-randomness request-checks queue-requests chat-history tool-calls context-limit
    joinable-streams model-list constraints disk-cache memory-budget abandoned-requests
    private-requests long-embeddings""",
    *own_fixes(upstream.NAME, "messages-api"),
    responses_api(upstream.NAME),
)
