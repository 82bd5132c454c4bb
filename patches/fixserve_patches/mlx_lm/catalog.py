"""The server and its fixes."""

from fixserve import Server, Wrap, private_socket, progress
from fixserve_patches.choices import choices
from fixserve_patches.mlx_lm import (
    adapter_cache,
    additive_penalties,
    batch_probe,
    cache_merge_guard,
    cached_tokens,
    checkpoint_rescue,
    default_adapter,
    draft_cache_key,
    draft_cache_split,
    draft_rollback,
    exact_cache_hit,
    exchange,
    fresh_randomness,
    gemma3n_batches,
    graceful_decode,
    kv_bits_layers,
    model_swap,
    own_top_logprobs,
    prefill_alone,
    request_checks,
    safe_trim,
    sequence_settings,
    settle_caches,
    token_buffer_seed,
    token_int32,
    unpadded_prefill,
    untrusted_code,
    xtc_tokens,
)
from fixserve_patches.mlx_lm.upstream import GENERATE
from fixserve_patches.supervision import supervision

SERVER = Server(
    name=exchange.NAME,
    distribution="mlx-lm",
    package="mlx_lm",
    launch=("-m", "mlx_lm", "server"),
    backend="fixserve_patches.mlx_lm.backend:MlxLm",
    oldest="0.30.7",
    newest_tested="0.32.2",
    wraps=exchange.WRAPS,
    gateway_wraps=(
        private_socket.FOR_HTTP_SERVER,
        Wrap(f"{GENERATE}:BatchGenerator.next", progress.computing),
        Wrap(f"{GENERATE}:stream_generate", progress.generating),
        Wrap("mlx.core:eval", progress.step),  # each part of a prefill, on every path
    ),
)

# Later fixes wrap earlier ones, and their request hooks run later. So the guard can hand the
# seed a recomputed row, sees a draft's corrected key, and gets plain integers from token-int32.
FIXES = (
    request_checks.FIX,
    settle_caches.FIX,
    safe_trim.FIX,
    draft_rollback.FIX,
    draft_cache_split.FIX,
    token_buffer_seed.FIX,
    cache_merge_guard.FIX,
    draft_cache_key.FIX,
    exact_cache_hit.FIX,
    checkpoint_rescue.FIX,
    kv_bits_layers.FIX,
    sequence_settings.FIX,
    gemma3n_batches.FIX,
    prefill_alone.FIX,
    unpadded_prefill.FIX,
    own_top_logprobs.FIX,
    additive_penalties.FIX,
    xtc_tokens.FIX,
    fresh_randomness.FIX,
    default_adapter.FIX,
    adapter_cache.FIX,
    untrusted_code.FIX,
    model_swap.FIX,
    batch_probe.FIX,
    graceful_decode.FIX,
    token_int32.FIX,
    cached_tokens.FIX,
    supervision(exchange.NAME),
    choices(exchange.NAME, requires=(f"{exchange.NAME}.supervision",)),
)
