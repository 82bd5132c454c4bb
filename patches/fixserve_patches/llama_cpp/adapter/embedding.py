"""Two ways to embed a text that is longer than the batch of a `Llama`'s context."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from fixserve import temporarily
from fixserve.upstream import LazyModule
from fixserve_patches.llama_cpp.adapter.context_state import CONTEXT_STATE, start_over, weights_of
from fixserve_patches.llama_cpp.adapter.upstream import (
    INTERNALS,
    LLAMA,
    Llama,
    architecture_of,
    context_of,
    model_of,
    native,
)

_batch_of = LLAMA.attribute("_batch")
EMBEDDING = (
    *CONTEXT_STATE,
    model_of,
    _batch_of,
    *INTERNALS.seams("LlamaContext LlamaBatch normalize_embedding"),
)

_internals: Any = LazyModule(INTERNALS.path)
_NON_CAUSAL = 1
_UNSPECIFIED = -1
# Some builds round the size of a context up to this.
_CONTEXT_STEP = 256

Vector = list[float]


def largest_batch(llama: Llama) -> int:
    """Return how many tokens llama.cpp computes, and so pools, at once."""
    micro_batch = int(native.llama_n_ubatch(context_of(llama).ctx))
    return min(llama.n_batch, micro_batch, room_for_one_text(llama))


def room_for_one_text(llama: Llama) -> int:
    """Return how many tokens of one text the KV cache holds. Some releases split it 256 ways."""
    context = context_of(llama)
    is_split = llama.context_params.n_seq_max > 1 and not llama.context_params.kv_unified
    if is_split and context.memory is not None:
        return llama.n_ctx() // int(llama.context_params.n_seq_max)
    return llama.n_ctx()


def longest_text(llama: Llama) -> int:
    """Return the most tokens that one text may have."""
    size = int(llama.context_params.n_ctx)  # one that is split is larger than was asked for
    # BERT has a table of positions, and llama.cpp aborts past its end.
    if architecture_of(llama) == "bert":
        return min(size, int(native.llama_model_n_ctx_train(llama.model)))
    return size


def gives_each_token_a_vector(llama: Llama) -> bool:
    """Return whether the model does no pooling."""
    return bool(llama.pooling_type() == native.LLAMA_POOLING_TYPE_NONE)


def takes_several_texts(llama: Llama) -> bool:
    """Return whether upstream embeds several texts in one batch rightly.

    It mixes up their vectors without pooling, and older releases refuse a second text.
    """
    return llama.context_params.n_seq_max > 1 and not gives_each_token_a_vector(llama)


def can_read_in_pieces(llama: Llama) -> bool:
    """Return whether no token's vector depends on a later one, and none is pooled with others."""
    is_unpooled = llama.pooling_type() in (
        native.LLAMA_POOLING_TYPE_NONE,
        native.LLAMA_POOLING_TYPE_LAST,
    )
    return is_unpooled and context_of(llama).memory is not None and _is_causal(llama)


def _is_causal(llama: Llama) -> bool:
    chosen = weights_of(llama).is_causal
    if chosen is not None:
        return chosen
    kind = llama.context_params.attention_type
    if kind != _UNSPECIFIED:
        return bool(kind != _NON_CAUSAL)
    architecture = architecture_of(llama)
    return llama.metadata.get(f"{architecture}.attention.causal") != "false"


def embed_in_pieces(llama: Llama, tokens: list[int], *, normalize: bool) -> Vector | list[Vector]:
    """Read the text through the KV cache, which takes no more memory than a short one."""
    context: Any = context_of(llama)
    batch = _batch_of(llama)
    width = llama.n_embd()
    step = largest_batch(llama)
    vectors: list[Vector] = []
    start_over(llama)
    try:
        for start in range(0, len(tokens), step):
            piece = tokens[start : start + step]
            batch.set_batch(piece, start, True)
            context.decode(batch)
            if gives_each_token_a_vector(llama):
                for index in range(len(piece)):
                    vectors.append(native.llama_get_embeddings_ith(context.ctx, index)[:width])
            else:
                vectors = [native.llama_get_embeddings_seq(context.ctx, 0)[:width]]
    finally:
        start_over(llama)
    if normalize:
        vectors = [_internals.normalize_embedding(vector) for vector in vectors]
    return vectors if gives_each_token_a_vector(llama) else vectors[0]


def _least_context(llama: Llama) -> int:
    """Return the smallest context that has the same RoPE factors as the model's own, or 0.

    LongRoPE takes other factors in a context that is larger than the model's original one.
    """
    architecture = architecture_of(llama)
    original = int(llama.metadata.get(f"{architecture}.rope.scaling.original_context_length", 0))
    return original + _CONTEXT_STEP if llama.n_ctx() > original else 0


@contextmanager
def larger_context(llama: Llama, tokens: int) -> Iterator[None]:
    """Lend the `Llama` a context that computes so many tokens at once, and free it afterwards."""
    parameters = type(llama.context_params).from_buffer_copy(llama.context_params)
    size = math.ceil(tokens / _CONTEXT_STEP) * _CONTEXT_STEP
    parameters.n_batch = size
    parameters.n_ubatch = size
    parameters.n_seq_max = 1
    parameters.n_ctx = max(size, _least_context(llama))
    context = _internals.LlamaContext(model=model_of(llama), params=parameters, verbose=False)
    with ExitStack() as stack:
        stack.enter_context(closing(context))
        batch = _internals.LlamaBatch(n_tokens=size, embd=0, n_seq_max=1, verbose=False)
        stack.enter_context(closing(batch))
        weights_of(llama).set_on(context.ctx)
        stack.enter_context(temporarily(llama, "_ctx", context))
        stack.enter_context(temporarily(llama, "_batch", batch))
        stack.enter_context(temporarily(llama, "n_batch", tokens))
        yield
