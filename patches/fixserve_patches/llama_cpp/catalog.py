"""The server and its fixes."""

from fixserve import Server, Wrap, private_socket, progress
from fixserve_patches.choices import choices
from fixserve_patches.llama_cpp import (
    adapter_cache,
    cached_tokens,
    checkpoint_rescue,
    fresh_randomness,
    graceful_decode,
    grammar_guard,
    middleware,
    queue_requests,
    request_checks,
    token_int32,
)
from fixserve_patches.llama_cpp.upstream import APP, INTERNALS, LLAMA, NAME
from fixserve_patches.supervision import supervision

SERVER = Server(
    name=NAME,
    distribution="llama-cpp-python",
    package="llama_cpp",
    serving_module=APP,
    launch=("-m", "llama_cpp.server"),
    backend="fixserve_patches.llama_cpp.backend:LlamaCpp",
    oldest="0.3.16",
    newest_tested="0.3.38",
    wraps=middleware.WRAPS,
    gateway_wraps=(
        private_socket.FOR_UVICORN,
        Wrap(f"{LLAMA}.generate", progress.generating),
        Wrap(f"{LLAMA}.embed", progress.computing),
        Wrap(f"{INTERNALS}:LlamaContext.decode", progress.step),
    ),
)

# Later fixes wrap earlier ones: the rescue acts before graceful-decode would start over, and the
# count of cached tokens takes in what both of them read.
FIXES = (
    graceful_decode.FIX,
    checkpoint_rescue.FIX,
    token_int32.FIX,
    grammar_guard.FIX,
    cached_tokens.FIX,
    adapter_cache.FIX,
    fresh_randomness.FIX,
    request_checks.FIX,
    queue_requests.FIX,
    supervision(NAME),
    choices(NAME, requires=(f"{NAME}.supervision",)),
)
