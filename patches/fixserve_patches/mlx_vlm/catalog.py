"""The server and its fixes."""

from fixserve import Server, Wrap, private_socket, progress
from fixserve_patches.gateway.catalog import gateway_fixes, own_fixes, reply_shape
from fixserve_patches.mlx.installation import check_back_end, install_command
from fixserve_patches.mlx_vlm.adapter import generation, http, journal, upstream

# At a call that several fixes share, their steps run in this order, the first outermost. So an
# earlier fix sees the arguments before a later one does, and sees the result after it.
_OUTERMOST_FIRST = (
    # These share no call with another fix.
    "gemma3n-positions",
    "chunked-cache",
    "model-list",
    "joinable-streams",
    # A tool's result is still one when it gets its breaks. A history loses the images that the
    # model cannot see before the rest are checked.
    "control-tokens",
    "chat-history",
    "image-guard",
    # A model's name is resolved before it gets its adapter, and before it is looked for.
    "model-names",
    "default-adapter",
    "model-swap",
    "untrusted-code",
    # The memory budget admits the reply that the context leaves room for, and has made room by
    # the time that a state is read from disk.
    "context-limit",
    "disk-cache",
    "memory-budget",
    "fair-prefill",
    "shared-prefix",
    # These two see each attempt that graceful-decode makes. The first needs the second's cache key.
    "private-requests",
    "media-cache",
    # A retry is steered after all other logits processors, and a failed prefill step runs again
    # with all the steps below.
    "graceful-decode",
    # It takes a request out of the server's queue before graceful-decode has seen it.
    "read-ahead",
    # A reply is cut at its stop string before it is searched for tool calls. A request has its
    # grammar and its checked settings by the time that draft-settings judges them.
    "constraints",
    "tool-calls",
    "stop-strings",
    "loop-guard",
    "thinking-controls",
    "sampling-defaults",
    "request-checks",
    "draft-settings",
    "abandoned-requests",
    "fresh-randomness",
    # These choose the arguments of a BatchGenerator, some of which only the next group adds.
    "shared-batch",
    "batch-probe",
    # These mend the library. A token's id is checked before it is matched against a stop.
    "stop-sequences",
    "token-int32",
    "token-buffer-seed",
    "sequence-settings",
    "own-prefill",
    "batch-padding",
    "gemma4-rows",
    "cache-merge-guard",
    "cache-sizes",
    "block-bytes",
    "settle-caches",
)

SERVER = Server(
    name=upstream.NAME,
    distribution="mlx-vlm",
    package="mlx_vlm",
    serving_module=upstream.SERVER,
    launch=("-m", upstream.SERVER),
    commands=("mlx_vlm.server",),
    shared_flags=("--api-key",),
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
        generation.advancing(progress.computing),
        generation.only_decoding(progress.computing),
        generation.only_prefilling(progress.computing),
        generation.generating(progress.generating),
    ),
    # A request that only counts tokens is answered before any limit applies to it.
    step_order=("messages-api", *_OUTERMOST_FIRST),
)

_WITH_LAYERS = ("messages-api", "read-ahead", "responses-api", "prefix-cache")

# The fixes go on from the inside out, so each comes after those that it requires. Their request
# hooks run in that order too, so a request is checked before its schema is relaxed.
FIXES = (
    *own_fixes(
        upstream.NAME, *(name for name in reversed(_OUTERMOST_FIRST) if name not in _WITH_LAYERS)
    ),
    *gateway_fixes(
        upstream.NAME,
        *own_fixes(upstream.NAME, *_WITH_LAYERS),
        reply_shape(upstream.NAME, upstream.STAGED),
        with_tools=upstream.STAGED,
        api_state="fixserve_patches.mlx_vlm.api_state:RuntimeSettings",
    ),
)
