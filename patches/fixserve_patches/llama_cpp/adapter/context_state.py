"""Holds what the adapter knows of each `Llama`'s context, and how the low-level calls find that."""

from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from fixserve import attached
from fixserve_patches.llama_cpp.adapter.contents import Contents, only_tokens
from fixserve_patches.llama_cpp.adapter.memory import MEMORY, Memory, set_token_count
from fixserve_patches.llama_cpp.adapter.upstream import Llama, address_of, context_of
from fixserve_patches.llama_cpp.adapter.weights import WEIGHTS, Weights
from fixserve_patches.shared.gguf.model_state import ModelState

CONTEXT_STATE = (*MEMORY, *WEIGHTS)


@dataclass(eq=False)
class ContextState:
    """The state of one context. The `Llama` refers to this, and not the reverse."""

    memory: Memory
    weights: Weights
    contents: Contents
    # The sizes of its states, which are read from the GGUF file when they are first needed.
    sizes: ModelState | None = None


@dataclass(frozen=True)
class NativeObjects:
    """Finds what this process has loaded into llama.cpp, by the addresses in its calls."""

    # A call names a context by its own address, or by that of its memory.
    contexts: WeakValueDictionary[int, ContextState] = field(default_factory=WeakValueDictionary)
    adapter_identities: dict[int, str] = field(default_factory=dict)


NATIVE_OBJECTS = NativeObjects()


def context_state_of(llama: Llama) -> ContextState:
    """Return the state of a `Llama`'s context."""
    return attached(llama, "context", lambda: _new_state(llama))


def memory_of(llama: Llama) -> Memory:
    """Return a `Llama`'s KV cache or recurrent state."""
    return context_state_of(llama).memory


def weights_of(llama: Llama) -> Weights:
    """Return the changes to a `Llama`'s weights that are in force."""
    return context_state_of(llama).weights


def contents_of(llama: Llama) -> Contents:
    """Return a `Llama`'s contents, brought up to date with whatever the program has done."""
    contents = context_state_of(llama).contents
    contents.catch_up(llama)
    return contents


def start_over(llama: Llama) -> None:
    """Empty the context."""
    memory_of(llama).clear()
    set_token_count(llama, 0)


def set_tokens(llama: Llama, packed: bytes) -> None:
    """Note that a state was loaded which fixserve had saved, with just these tokens in it."""
    tokens = memoryview(packed).cast("q")
    llama.input_ids[: len(tokens)] = tokens
    set_token_count(llama, len(tokens))
    contents_of(llama).after_load(llama, only_tokens(weights_of(llama)))


def _new_state(llama: Llama) -> ContextState:
    memory = Memory(llama)
    weights = Weights(llama, NATIVE_OBJECTS.adapter_identities)
    state = ContextState(memory, weights, Contents(memory, weights))
    context = context_of(llama)
    for handle in (context.ctx, context.memory):
        if handle:
            NATIVE_OBJECTS.contexts[address_of(handle)] = state
    return state
