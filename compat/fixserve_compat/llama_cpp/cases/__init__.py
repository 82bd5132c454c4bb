"""Every case for llama-cpp-python."""

from fixserve_compat.llama_cpp.cases import crashes, grammars, requests, state

CASES = [*state.CASES, *grammars.CASES, *requests.CASES, *crashes.CASES]
