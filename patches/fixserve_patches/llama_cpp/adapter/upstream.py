"""llama-cpp-python's classes and stages. Importing this does not import it."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache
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
INTERNALS = Namespace("llama_cpp._internals")

native: Any = LazyModule(NATIVE.path)


class Model(Protocol):
    """Upstream's `LlamaModel`: the weights and the vocabulary."""

    vocab: object

    def n_vocab(self) -> int: ...
    def token_get_text(self, token: int) -> str: ...
    def tokenize(self, text: bytes, add_bos: bool, special: bool) -> list[int]: ...


class Context(Protocol):
    """Upstream's `LlamaContext`. An encoder's has no `memory`, which is the KV cache."""

    ctx: object
    memory: object


class Llama(Protocol):
    """Upstream's `Llama`: a loaded model with its one context."""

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


# The stages, in the order in which a request comes to them.
loading = LLAMA.stage("__init__")
making_context = INTERNALS.stage("LlamaContext.__init__", "model params")
# The server takes its lock on the model, sends a stream, and lets the lock go, all in this call.
streaming = APP.stage("get_event_publisher")
chatting = LLAMA.stage("create_chat_completion", "messages * tools response_format")
tokenizing = LLAMA.stage("tokenize", "text")
spelling_out_bound = GRAMMARS.stage(
    "_build_repetition", "item_rule min_items max_items separator_rule"
)
completing = LLAMA.stage(
    "_create_completion", "prompt * max_tokens logprobs echo seed logits_processor logit_bias"
)
generating = WrapStage(LLAMA.seam("generate", "tokens * reset"), needs=LLAMA.seams_of(Llama))
# Here the context is as near to a prompt as the checkpoints in memory can bring it.
resuming: Stage[Callable[[Llama, bytes], None]] = Stage()
making_sampler = LLAMA.stage("_init_sampler")
adding_grammar = INTERNALS.stage("LlamaSampler.add_grammar", "model grammar")
evaluating = LLAMA.stage("eval", "tokens")
embedding = LLAMA.stage("embed", "input normalize truncate return_count")
saving_state = LLAMA.stage("save_state")
loading_state = LLAMA.stage("load_state", "state")
adding_sequence = INTERNALS.stage("LlamaBatch.add_sequence", "batch")
filling_batch = INTERNALS.stage("LlamaBatch.set_batch", "batch n_past logits_all")
decoding = INTERNALS.stage("LlamaContext.decode", "batch")
sampling = INTERNALS.stage("LlamaSampler.sample", "ctx idx")
detokenizing = INTERNALS.stage("LlamaModel.detokenize", "tokens special")

context_of: Attribute[Context] = LLAMA.attribute("_ctx")
model_of: Attribute[Model] = LLAMA.attribute("_model")
# This is how many tokens a prompt and its reply may have together.
limit_of: Attribute[int] = LLAMA.attribute("_n_ctx")
seed_of: Attribute[int] = LLAMA.attribute("_seed")
keeps_all_logits: Attribute[bool] = LLAMA.attribute("_logits_all")
text_of: Attribute[str] = GRAMMARS.attribute("LlamaGrammar._grammar")
root_of: Attribute[str] = GRAMMARS.attribute("LlamaGrammar._root")


@cache
def release() -> Version:
    """Return the version of llama-cpp-python."""
    return Version(import_module("llama_cpp").__version__)


def engine() -> object:
    """Return what identifies the release, and the build of llama.cpp that it has loaded."""
    path = vars(native._lib)["_name"]
    build = None
    if os.path.exists(path):
        library = os.stat(path)
        build = (library.st_size, library.st_mtime_ns)
    return import_module("llama_cpp").__version__, build, native.llama_print_system_info()


def takes_empty_loops() -> bool:
    """Return whether llama.cpp can repeat a rule that may be empty. Older builds crash on that."""
    return release() >= Version("0.3.23")


def architecture_of(llama: Llama) -> str:
    """Return the name that the model's GGUF gives its architecture."""
    return llama.metadata.get("general.architecture", "")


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
    """Have llama.cpp allocate a context, so that its log shows what that takes."""
    context_class = import_module(INTERNALS.path).LlamaContext
    context_class(model=model, params=parameters, verbose=False).close()


def set_limit(llama: Llama, tokens: int) -> None:
    """Let a prompt and its reply use only that much of the context."""
    vars(llama)["_n_ctx"] = tokens


def address_of(pointer: Any) -> int:
    """Return the address in any form of pointer that ctypes takes, or 0 for NULL."""
    if type(pointer) is int:
        return pointer
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def value_of(argument: Any) -> Any:
    """Return the plain value of an argument, which a program may have passed as a ctypes object."""
    return getattr(argument, "value", argument)


def sees_images(llama: Llama) -> bool:
    """Return whether the model's chat handler reads images.

    An image leaves no token that would tell it from another.
    """
    return hasattr(llama.chat_handler, "clip_model_path")


def held_tokens(llama: Llama) -> list[int]:
    """Return the tokens that the context holds."""
    return list(llama.input_ids[: llama.n_tokens].tolist())


def packed_tokens(llama: Llama) -> bytes:
    """Return the same as `pack(held_tokens(llama))`, without making an object for each token."""
    return bytes(llama.input_ids[: llama.n_tokens].astype("q").tobytes())
