"""The size of a `Llama`'s checkpoints, from its GGUF file and the settings of its context."""

from packaging.version import Version

from fixserve_patches.llama_cpp.adapter.context_state import context_state_of
from fixserve_patches.llama_cpp.adapter.upstream import Llama, release
from fixserve_patches.shared.gguf.key_table import read_keys
from fixserve_patches.shared.gguf.model_state import VALUE_BYTES, Cache, ModelState

# The types of a KV cache, by their numbers in ggml.
_TYPES = {1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 20: "iq4_nl", 30: "bf16"}
_SAVES_ONLY_THE_WINDOW = Version("0.3.38")


def checkpoint_bytes(llama: Llama, tokens: int) -> int:
    """Return the size of a checkpoint that is taken after that many tokens."""
    state = context_state_of(llama)
    if state.sizes is None:
        state.sizes = ModelState(read_keys(llama.model_path))
    settings = llama.context_params
    key_type = _TYPES.get(settings.type_k, "f32")
    value_type = _TYPES.get(settings.type_v, "f32")
    cache = Cache(
        value_bytes=(VALUE_BYTES[key_type], VALUE_BYTES[value_type]),
        micro_batch=settings.n_ubatch,
        spare_rows=release() < _SAVES_ONLY_THE_WINDOW,
        full=settings.swa_full,
    )
    return state.sizes.checkpoint_bytes(cache, tokens)
