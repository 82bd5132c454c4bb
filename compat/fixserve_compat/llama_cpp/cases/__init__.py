"""Every case for llama-cpp-python."""

from fixserve_compat.llama_cpp.cases import (
    adapters,
    crashes,
    embeddings,
    grammars,
    images,
    requests,
    state,
)

CASES = [
    *state.CASES,
    *grammars.CASES,
    *requests.CASES,
    *adapters.CASES,
    *crashes.CASES,
    *images.CASES,
    *embeddings.CASES,
]
