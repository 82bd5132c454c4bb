"""llama-cpp-python's classes and stages. Importing this does not import it."""

import ctypes
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Protocol

from packaging.version import Version

from fixserve import Namespace
from fixserve.seam import Stage, WrapStage
from fixserve.upstream import Attribute, LazyModule

NAME = "llama-cpp"

LLAMA = Namespace("llama_cpp.llama:Llama")
GRAMMARS = Namespace("llama_cpp.llama_grammar")
NATIVE = Namespace("llama_cpp.llama_cpp")
APP = Namespace("llama_cpp.server.app")
_INTERNALS = Namespace("llama_cpp._internals")

native: Any = LazyModule(NATIVE.path)


class Model(Protocol):
    vocab: object

    def n_vocab(self) -> int: ...
    def token_get_text(self, token: int) -> str: ...
    def tokenize(self, text: bytes, add_bos: bool, special: bool) -> list[int]: ...


class Context(Protocol):
    ctx: object
    memory: object


class Llama(Protocol):
    model: object
    model_path: str
    lora_path: str | None
    lora_scale: float
    metadata: dict[str, str]
    chat_handler: object
    chat_format: str | None
    draft_model: object
    cache: Any
    context_params: Any
    kv_overrides: object
    input_ids: Any
    n_tokens: int
    n_batch: int
    last_n_tokens_size: int
    _requires_eval: bool

    def n_ctx(self) -> int: ...
    def n_vocab(self) -> int: ...
    def n_embd(self) -> int: ...
    def pooling_type(self) -> int: ...
    def tokenize(self, text: bytes) -> list[int]: ...
    def token_bos(self) -> int: ...
    def token_eos(self) -> int: ...
    def detokenize(self, tokens: list[int], *, special: bool) -> bytes: ...
    def set_seed(self, seed: int) -> None: ...
    def eval(self, tokens: Sequence[int]) -> None: ...
    def longest_token_prefix(self, a: Sequence[int], b: Sequence[int]) -> int: ...


# In the order in which a request comes to them.
loading = LLAMA.stage("__init__", order="adapter-cache disk-cache graceful-decode memory-budget")
making_context = _INTERNALS.stage("LlamaContext.__init__", "model params")
chatting = LLAMA.stage(
    "create_chat_completion",
    "messages * tools response_format",
    order="chat-history tool-calls constraints grammar-guard cached-tokens checkpoint-rescue",
)
spelling_out_bound = GRAMMARS.stage(
    "_build_repetition", "item_rule min_items max_items separator_rule"
)
completing = LLAMA.stage(
    "_create_completion",
    "prompt * max_tokens logprobs echo seed logits_processor logit_bias",
    order="""memory-budget disk-cache messages-api context-limit tool-calls constraints
    request-checks fresh-randomness cached-tokens token-int32 adapter-cache checkpoint-rescue""",
)
# So the rescue acts before graceful-decode would start over, and what both read is counted.
generating = WrapStage(
    LLAMA.seam("generate", "tokens * reset"),
    order="""messages-api constraints request-checks adapter-cache memory-budget cached-tokens
    disk-cache checkpoint-rescue graceful-decode""",
    needs=LLAMA.seams_of(Llama),
)
# The context is as near to a prompt as the checkpoints in memory can bring it.
resuming: Stage[Callable[[Llama, bytes], None]] = Stage()
making_sampler = LLAMA.stage("_init_sampler")
adding_grammar = _INTERNALS.stage("LlamaSampler.add_grammar", "model grammar")
evaluating = LLAMA.stage(
    "eval", "tokens", order="token-int32 checkpoint-rescue disk-cache graceful-decode"
)
embedding = LLAMA.stage("embed", "input normalize truncate return_count")
saving_state = LLAMA.stage("save_state", order="adapter-cache graceful-decode")
loading_state = LLAMA.stage("load_state", "state")
adding_sequence = _INTERNALS.stage("LlamaBatch.add_sequence", "batch")
decoding = _INTERNALS.stage("LlamaContext.decode", "batch", "abandoned-requests cached-tokens")
sampling = _INTERNALS.stage(
    "LlamaSampler.sample", "ctx idx", order="constraints grammar-guard graceful-decode"
)
detokenizing = _INTERNALS.stage(
    "LlamaModel.detokenize", "tokens special", order="token-int32 tool-calls"
)

context_of: Attribute[Context] = LLAMA.attribute("_ctx")
model_of: Attribute[Model] = LLAMA.attribute("_model")
# The tokens that a prompt and its reply may have together.
limit_of: Attribute[int] = LLAMA.attribute("_n_ctx")
seed_of: Attribute[int] = LLAMA.attribute("_seed")
keeps_all_logits: Attribute[bool] = LLAMA.attribute("_logits_all")
text_of: Attribute[str] = GRAMMARS.attribute("LlamaGrammar._grammar")
root_of: Attribute[str] = GRAMMARS.attribute("LlamaGrammar._root")


def engine() -> object:
    """The release, and the build of llama.cpp that it has loaded."""
    name = vars(native._lib)["_name"]
    library = os.stat(name) if os.path.exists(name) else None
    built = library and (library.st_size, library.st_mtime_ns)
    return import_module("llama_cpp").__version__, built, native.llama_print_system_info()


def context_settings(llama: Llama) -> list[tuple[str, object]]:
    """Return the numbers that the context was made with, apart from its counts of threads."""
    parameters = llama.context_params
    numbers = (ctypes.c_bool, ctypes.c_int, ctypes.c_uint, ctypes.c_float)
    return [
        (name, getattr(parameters, name))
        for name, kind in vars(type(parameters))["_fields_"]
        if kind in numbers and not name.startswith("n_threads")
    ]


def head_width(llama: Llama) -> int:
    """Return the width of an attention head, or 0 if the GGUF leaves it to the model's width."""
    text = ctypes.create_string_buffer(128)
    native.llama_model_meta_val_str(llama.model, b"general.architecture", text, len(text))
    key = text.value + b".attention.key_length"
    native.llama_model_meta_val_str(llama.model, key, text, len(text))
    return int(text.value) if text.value.isdigit() else 0


def make_and_free_context(model: object, parameters: object) -> None:
    """Have llama.cpp allocate a context, so that its log tells what that takes."""
    context_class = import_module(_INTERNALS.path).LlamaContext
    context_class(model=model, params=parameters, verbose=False).close()


def set_limit(llama: Llama, tokens: int) -> None:
    """Let a prompt and its reply use only that much of the context."""
    vars(llama)["_n_ctx"] = tokens


def address_of(pointer: Any) -> int:
    """Return the address in any form of pointer that ctypes takes, or 0 for NULL."""
    return pointer if type(pointer) is int else ctypes.cast(pointer, ctypes.c_void_p).value or 0


def sees_images(llama: Llama) -> bool:
    """An image leaves no token that would tell it from another."""
    return hasattr(llama.chat_handler, "clip_model_path")


def held_tokens(llama: Llama) -> list[int]:
    return list(llama.input_ids[: llama.n_tokens].tolist())


def packed_tokens(llama: Llama) -> bytes:
    """The same as `pack(held_tokens(llama))`, without a Python object for each."""
    return bytes(llama.input_ids[: llama.n_tokens].astype("q").tobytes())


def takes_empty_loops() -> bool:
    """Returns whether its llama.cpp can repeat a rule that may be empty. Before, it crashes."""
    return Version(import_module("llama_cpp").__version__) >= Version("0.3.23")
