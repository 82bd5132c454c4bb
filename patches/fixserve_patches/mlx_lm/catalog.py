"""The server and its fixes."""

from fixserve import Server, Wrap, private_socket, progress
from fixserve_patches.gateway.catalog import gateway_fixes, own_fixes, reply_shape, responses_api
from fixserve_patches.mlx.installation import check_back_end, install_command
from fixserve_patches.mlx_lm.adapter import generation, http
from fixserve_patches.mlx_lm.adapter.upstream import NAME

# At every stage the steps run in this order. At a call, that makes the first one outermost: it gets
# the arguments first, and the result last.
_STEP_ORDER = (
    # A request is checked and put into shape before anything is spent on it.
    "request-checks",
    "model-names",
    "control-tokens",
    "chat-history",
    "sampling-defaults",
    "context-limit",
    "token-int32",
    # A reply's tokens pass these from last to first, so it is cut at a stop string before it is
    # read for tool calls, and only the tokens that are left get their logprobs sent.
    "joinable-streams",
    "tool-calls",
    "messages-api",
    "stop-strings",
    "own-top-logprobs",
    "abandoned-requests",
    "loop-guard",
    # A request waits for its prefix before it claims memory.
    "shared-prefix",
    # The disk gets a state even if memory has no room for it. Both look at a new model only after
    # the probe and the swap below are done with it.
    "disk-cache",
    "memory-budget",
    # Both take steps within the budget.
    "read-ahead",
    "fair-prefill",
    # Checkpoints are read with the step size and the layers' settings that come before them.
    "kv-bits-layers",
    "sequence-settings",
    "unpadded-prefill",
    "prefill-alone",
    "checkpoint-rescue",
    # A model is probed once its weights have been read, and any failure to open it keeps the old.
    "batch-probe",
    "model-swap",
    "untrusted-code",
    "default-adapter",
    # A draft is out of the cache before anything looks at that.
    "prompt-drafts",
    # The guard checks a cache under its corrected key, and each search that an exact hit repeats.
    # It may send a row back to be recomputed, so the seed comes after it.
    "draft-cache-key",
    "exact-cache-hit",
    "cache-merge-guard",
    "token-buffer-seed",
    # Each of these wraps the model that the one before it hands on.
    "draft-cache-split",
    "graceful-decode",
    "draft-rollback",
    # These stand closest to upstream. A rewind of drafts is no trim, and a failed start ends the
    # server before graceful-decode could keep it alive.
    "safe-trim",
    "settle-caches",
    "failed-start",
    # Logits processors are appended from last to first: the penalties, then the grammar's mask,
    # the end of a thought, and then graceful-decode's steering, which must have the last word.
    "thinking-controls",
    "constraints",
    "additive-penalties",
    # The place of these does not matter.
    "adapter-cache",
    "cached-tokens",
    "chunked-cache",
    "fresh-randomness",
    "gemma3n-batches",
    "model-list",
    "nul-characters",
    "xtc-tokens",
)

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
    step_order=_STEP_ORDER,
    wraps=http.WRAPS,
    optional_wraps=http.OPTIONAL_WRAPS,
    gateway_wraps=(
        private_socket.FOR_HTTP_SERVER,
        Wrap("mlx.core:eval", progress.step),  # each part of a prefill, on every path
        generation.advancing(progress.computing),
        generation.streaming(progress.generating),
    ),
)

# These have layers too, so they take their places among the gateway's fixes.
_WITH_LAYERS = ("messages-api", "read-ahead")
_OWN_FIXES = own_fixes(NAME, *(name for name in _STEP_ORDER if name not in _WITH_LAYERS))

FIXES = (
    # A fix is applied after those that it requires, and those require none themselves.
    *(fix for fix in _OWN_FIXES if not fix.requires),
    *(fix for fix in _OWN_FIXES if fix.requires),
    *gateway_fixes(NAME, *own_fixes(NAME, *_WITH_LAYERS), responses_api(NAME), reply_shape(NAME)),
)
