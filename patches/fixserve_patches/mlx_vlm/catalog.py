"""The server and its fixes."""

from fixserve import Server, Wrap, private_socket, progress
from fixserve_patches.choices import choices
from fixserve_patches.mlx_vlm import (
    batch_padding,
    batch_probe,
    cache_merge_guard,
    cache_sizes,
    default_adapter,
    fresh_randomness,
    gemma4_rows,
    graceful_decode,
    image_guard,
    middleware,
    model_swap,
    own_prefill,
    request_checks,
    sequence_settings,
    settle_caches,
    shared_batch,
    stop_sequences,
    stop_strings,
    token_buffer_seed,
    token_int32,
    untrusted_code,
)
from fixserve_patches.mlx_vlm.upstream import GENERATE, NAME, on_batch_steps, on_generate
from fixserve_patches.mlx_vlm.upstream import SERVER as SERVING_MODULE
from fixserve_patches.supervision import supervision

SERVER = Server(
    name=NAME,
    distribution="mlx-vlm",
    package="mlx_vlm",
    serving_module=SERVING_MODULE,
    launch=("-m", SERVING_MODULE),
    backend="fixserve_patches.mlx_vlm.backend:MlxVlm",
    oldest="0.4.3",
    newest_tested="0.8.6",
    wraps=middleware.WRAPS,
    gateway_wraps=(
        private_socket.FOR_UVICORN,
        *on_batch_steps(progress.computing),
        Wrap(f"{GENERATE}:BatchGenerator.prefill_step", progress.computing, versions=">=0.8"),
        *on_generate("generate_step", progress.generating),
        Wrap("mlx.core:eval", progress.step),  # each part of a prefill, on every path
    ),
)

# Later fixes wrap earlier ones. So a bad id is caught before it is matched against a stop, and
# graceful-decode adds its processor to the list that carries the request's sampler.
FIXES = (
    settle_caches.FIX,
    cache_sizes.FIX,
    cache_merge_guard.FIX,
    gemma4_rows.FIX,
    batch_padding.FIX,
    own_prefill.FIX,
    sequence_settings.FIX,
    token_buffer_seed.FIX,
    token_int32.FIX,
    stop_sequences.FIX,
    batch_probe.FIX,
    fresh_randomness.FIX,
    shared_batch.FIX,
    graceful_decode.FIX,
    request_checks.FIX,
    untrusted_code.FIX,
    model_swap.FIX,
    default_adapter.FIX,
    image_guard.FIX,
    stop_strings.FIX,
    supervision(NAME),
    choices(NAME, requires=(f"{NAME}.supervision",)),
)
