"""Cases with texts that are longer than the batch, and several texts in one request."""

from functools import partial

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.llama_cpp.serving import serve
from fixserve_compat.workloads.embeddings import LONG_TEXT, embed, same_vectors, vectors_in
from fixserve_compat.workloads.requests import refused, words

_TEXTS = [words(300, 1), LONG_TEXT, words(300, 2), words(5)]


def _long_texts(lab: Lab, kind: str, *flags: object, too_long: int = 3000) -> Evidence:
    start = partial(serve, lab, "--embedding", True, kind=kind)
    unpatched = {"FIXSERVE_DISABLE": "*"}
    roomy = ["--n_batch", 1024, "--n_ubatch", 1024]
    if lab.environment.version == "0.3.23":  # it gives each text a 256th of the context
        roomy += ["--n_ctx", 256 * 1024]
    with start(*roomy, variables=unpatched) as in_one_batch:
        expected = [vectors_in(embed(in_one_batch, text))[0] for text in _TEXTS]
    with start(*flags) as server:
        reply = embed(server, LONG_TEXT)
        yield same_vectors(f"{kind}: a long text is embedded whole", reply, expected[1:2])
        yield Check.equal("its tokens are counted", reply.usage.get("prompt_tokens"), 902)
        yield same_vectors("so is each of several", embed(server, _TEXTS), expected)
        short = embed(server, _TEXTS[::2])
        yield same_vectors("and each of two that overfill a batch together", short, expected[::2])
        yield refused("one beyond the context gets 400", embed(server, words(too_long)), "input")


def long_text_for_an_encoder(lab: Lab) -> Evidence:
    """A BERT with 1,024 positions embeds 902 tokens, in a context of 2,048."""
    return _long_texts(lab, "encoder", too_long=1100)


def long_text_for_a_decoder(lab: Lab) -> Evidence:
    """Llamas that pool by the mean, by the last token, and not at all each embed 902 tokens."""
    yield from _long_texts(lab, "mean-pooled", "--n_batch", 2048)
    yield from _long_texts(lab, "last-pooled")
    yield from _long_texts(lab, "dense")


CASES = [
    Case("llama-cpp.long-embeddings", long_text_for_an_encoder),
    Case("llama-cpp.long-embeddings", long_text_for_a_decoder),
]
