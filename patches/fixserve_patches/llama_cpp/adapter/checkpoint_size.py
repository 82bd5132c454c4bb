"""The size of a `Llama`'s checkpoints, from its GGUF file and the settings of its context."""

from importlib import import_module

from packaging.version import Version

from fixserve import attached
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.shared.gguf.key_table import read_keys
from fixserve_patches.shared.gguf.model_state import VALUE_BYTES, Cache, ModelState

# By their numbers in ggml.
_TYPES = {1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 20: "iq4_nl", 30: "bf16"}
_SAVES_ONLY_THE_WINDOW = Version("0.3.38")


def checkpoint_bytes(llama: Llama, tokens: int) -> int:
    """Of one that is taken after that many tokens."""
    model = attached(llama, "model_state", lambda: ModelState(read_keys(llama.model_path)))
    settings = llama.context_params
    key_type = _TYPES.get(settings.type_k, "f32")
    value_type = _TYPES.get(settings.type_v, "f32")
    cache = Cache(
        value_bytes=(VALUE_BYTES[key_type], VALUE_BYTES[value_type]),
        micro_batch=settings.n_ubatch,
        spare_rows=Version(import_module("llama_cpp").__version__) < _SAVES_ONLY_THE_WINDOW,
        full=settings.swa_full,
    )
    return model.checkpoint_bytes(cache, tokens)
