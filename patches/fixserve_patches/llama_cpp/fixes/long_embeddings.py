"""A text that is longer than the batch is embedded without its end, or gets 500.

Embeds the whole text: piece by piece where the model allows, or else in a larger batch that is
freed afterwards. A text that does not fit the context or the memory gets 400.
"""

from typing import Any

from fixserve import ModuleFix, Proceed, refusal, temporarily
from fixserve.errors import ContextFullError
from fixserve.host.activation import current_settings
from fixserve_patches.llama_cpp.adapter import embedding, upstream
from fixserve_patches.llama_cpp.adapter.upstream import Llama, native
from fixserve_patches.shared.embedding_memory import one_pass_bytes, too_large_for_memory
from fixserve_patches.shared.memory.budget import machine_memory

FIX = ModuleFix(
    __name__,
    requires=("llama-cpp.graceful-decode",),
    seams=embedding.EMBEDDING,
    links=("https://github.com/abetlen/llama-cpp-python/issues/1762",),
)


@FIX.around(upstream.embedding)
def _embed(
    proceed: Proceed[Any],
    llama: Llama,
    /,
    input: str | list[str],
    normalize: bool = False,
    truncate: bool = False,
    return_count: bool = False,
) -> object:
    """Embed each text whole. It is cut only for a caller that passes `truncate=True` itself."""
    texts = [input] if isinstance(input, str) else list(input)
    if not (llama.context_params.embeddings and texts):
        return proceed()
    tokenized = [llama.tokenize(text.encode()) for text in texts]
    if truncate:
        tokenized = [tokens[: llama.n_batch] for tokens in tokenized]
    lengths = [len(tokens) for tokens in tokenized]
    longest = max(lengths)
    limit = embedding.longest_text(llama)
    if longest > limit:
        FIX.record("refused", f"a text of {longest} tokens for a context of {limit}")
        raise ContextFullError(longest, limit, "input")

    batch_size = embedding.largest_batch(llama)
    if longest <= batch_size and (len(texts) == 1 or embedding.takes_several_texts(llama)):
        # Upstream fills `n_batch` with texts, and llama.cpp would split one between two passes.
        with temporarily(llama, "n_batch", batch_size):
            return proceed(input=input if isinstance(input, str) else texts)

    def embed_one(text: str, tokens: list[int]) -> object:
        if not tokens and embedding.gives_each_token_a_vector(llama):
            return []
        if len(tokens) <= batch_size:
            return proceed(input=text, return_count=False)
        FIX.record("repaired", f"embedded all of a text of {len(tokens)} tokens")
        fits_the_kv_cache = len(tokens) <= embedding.room_for_one_text(llama)
        if fits_the_kv_cache and embedding.can_read_in_pieces(llama):
            return embedding.embed_in_pieces(llama, tokens, normalize=normalize)
        _check_memory(llama, len(tokens))
        with embedding.larger_context(llama, len(tokens)):
            return proceed(input=text, return_count=False)

    vectors = [embed_one(text, tokens) for text, tokens in zip(texts, tokenized, strict=True)]
    output = vectors[0] if isinstance(input, str) else vectors
    return (output, sum(lengths)) if return_count else output


def _check_memory(llama: Llama, tokens: int) -> None:
    """Refuse a text for which one pass would take too much memory."""
    heads = native.llama_model_n_head(llama.model)
    needed = one_pass_bytes(tokens, width=llama.n_embd(), heads=heads, vocabulary=llama.n_vocab())
    budget = current_settings().memory_bytes or machine_memory() // 2
    room = max(budget - native.llama_model_size(llama.model), 0)
    if needed > room:
        remedy = "Send shorter texts, or raise --memory-bytes."
        message = f"{too_large_for_memory(tokens, needed, room)} {remedy}"
        raise refusal(FIX.id, "input", message, code="context_length_exceeded")
