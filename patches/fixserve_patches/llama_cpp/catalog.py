"""The server and its fixes."""

from fixserve import Server, private_socket, progress
from fixserve_patches.gateway.catalog import gateway_fixes, image_formats, own_fixes, responses_api
from fixserve_patches.llama_cpp.adapter import http, upstream

# At a call that several fixes share, their steps run in this order, the first outermost. So an
# earlier fix sees the arguments before a later one does, and sees the result after it.
_OUTERMOST_FIRST = (
    # The steps of these depend on those of no other fix.
    "long-embeddings",
    "private-requests",
    "abandoned-requests",
    "model-list",
    "queue-requests",
    # The budget makes room before anything is restored, and adds its cause to the error with which
    # context-limit refuses a prompt.
    "memory-budget",
    "context-limit",
    # A token's id is checked before any other fix acts on it.
    "token-int32",
    # These shape the request. A history is fitted to the template before its checkpoints are
    # placed, and a forced call drops the `response_format` before that is made a grammar.
    "control-tokens",
    "chat-history",
    "sampling-defaults",
    "loop-guard",
    "constraints",
    "joinable-streams",
    "thinking-controls",
    "tool-calls",
    "request-checks",
    "grammar-guard",
    "fresh-randomness",
    # These move the context. What other adapters have computed is dropped first, and cached-tokens
    # counts all that the three below it compute. They run under the disk cache's lock, and a
    # checkpoint is tried before graceful-decode would start over.
    "adapter-cache",
    "cached-tokens",
    "disk-cache",
    "checkpoint-rescue",
    # To all before it, a reply grows by one token at a time.
    "prompt-drafts",
    "graceful-decode",
)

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
    # A request that only counts tokens is answered before any limit applies to it. To the
    # other fixes, a read-ahead is a request whose prefill comes in short steps.
    step_order=("messages-api", "read-ahead", *_OUTERMOST_FIRST),
)

# The fixes go on from the inside out, so each comes after those that it requires. Their hooks run
# in that order too: a request is checked before context-limit lifts its limit, and the calls in a
# reply are read before they are made joinable or cut down to one.
FIXES = (
    *own_fixes(upstream.NAME, *reversed(_OUTERMOST_FIRST)),
    *gateway_fixes(
        upstream.NAME,
        *own_fixes(upstream.NAME, "messages-api", "read-ahead"),
        responses_api(upstream.NAME),
        image_formats(upstream.NAME, ">0.3.23"),
    ),
)
