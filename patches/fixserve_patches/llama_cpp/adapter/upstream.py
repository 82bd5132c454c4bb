"""llama-cpp-python's classes and stages. Importing this does not import it."""

from collections.abc import Sequence
from typing import Any, Protocol

from fixserve.seam import WrapStage
from fixserve_patches.features.upstream import LazyModule, Namespace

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
    draft_model: object
    input_ids: Any
    n_tokens: int
    n_batch: int
    last_n_tokens_size: int
    _ctx: Context
    _model: Model
    _seed: int
    _logits_all: bool
    _requires_eval: bool

    def n_ctx(self) -> int: ...
    def n_vocab(self) -> int: ...
    def token_bos(self) -> int: ...
    def token_eos(self) -> int: ...
    def set_seed(self, seed: int) -> None: ...
    def eval(self, tokens: Sequence[int]) -> None: ...
    def longest_token_prefix(self, a: Sequence[int], b: Sequence[int]) -> int: ...


# In the order in which a request comes to them.
chatting = WrapStage(
    LLAMA.seam("create_chat_completion", "messages tools response_format"),
    order="grammar-guard checkpoint-rescue",
)
spelling_out_bound = WrapStage(
    GRAMMARS.seam("_build_repetition", "item_rule min_items max_items separator_rule")
)
completing = WrapStage(
    LLAMA.seam("_create_completion", "logprobs echo seed logits_processor logit_bias"),
    order="request-checks fresh-randomness cached-tokens token-int32 checkpoint-rescue",
)
# So the rescue acts before graceful-decode would start over, and what both read is counted.
generating = WrapStage(
    LLAMA.seam("generate", "tokens reset"),
    order="request-checks cached-tokens checkpoint-rescue graceful-decode",
    needs=LLAMA.seams_of(Llama),
)
making_sampler = WrapStage(LLAMA.seam("_init_sampler"))
adding_grammar = WrapStage(_INTERNALS.seam("LlamaSampler.add_grammar", "model grammar"))
evaluating = WrapStage(
    LLAMA.seam("eval", "tokens"), order="token-int32 checkpoint-rescue graceful-decode"
)
adding_sequence = WrapStage(_INTERNALS.seam("LlamaBatch.add_sequence", "batch"))
decoding = WrapStage(_INTERNALS.seam("LlamaContext.decode", "batch"))
sampling = WrapStage(
    _INTERNALS.seam("LlamaSampler.sample", "ctx idx"), order="grammar-guard graceful-decode"
)
detokenizing = WrapStage(_INTERNALS.seam("LlamaModel.detokenize", "tokens"))

CONTEXT, MODEL, SEED, LOGITS_ALL = LLAMA.seams("_ctx _model _seed _logits_all")
GRAMMAR_TEXT = (GRAMMARS / "LlamaGrammar").seams("_grammar _root")


def context_of(llama: Llama) -> Context:
    return llama._ctx


def model_of(llama: Llama) -> Model:
    return llama._model


def seed_of(llama: Llama) -> int:
    return llama._seed


def keeps_all_logits(llama: Llama) -> bool:
    return llama._logits_all


def text_and_root(grammar: Any) -> tuple[str, str]:
    return grammar._grammar, grammar._root


def held_tokens(llama: Llama) -> list[int]:
    return list(llama.input_ids[: llama.n_tokens].tolist())
