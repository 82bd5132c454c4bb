"""Cases with texts to embed that are longer than the physical batch."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fixserve_compat import Case, Evidence, Lab
from fixserve_compat.llama_server.serving import serve
from fixserve_compat.workloads.embeddings import LONG_TEXT, embed, same_vectors, vectors_in
from fixserve_compat.workloads.requests import refused, words

_TEXTS = [words(5), LONG_TEXT, words(600, 1), words(300, 2)]


def long_texts(lab: Lab) -> Evidence:
    """Texts of up to 902 tokens arrive together, for a BERT and a mean-pooled Llama."""
    for kind in ("encoder", "mean-pooled"):
        start = partial(serve, lab, "--embeddings", kind=kind, context=2048)
        with start("-ub", 1024) as in_one_batch:
            expected = [vectors_in(embed(in_one_batch, text)) for text in _TEXTS]
        with start() as server, ThreadPoolExecutor(len(_TEXTS)) as pool:
            replies = pool.map(partial(embed, server), _TEXTS)
            for reply, vectors in zip(replies, expected, strict=True):
                yield same_vectors(f"{kind}: the whole text is embedded", reply, vectors)
            yield refused("one beyond the context gets 400", embed(server, words(3000)), "input")


CASES = [Case("llama-server.long-embeddings", long_texts)]
