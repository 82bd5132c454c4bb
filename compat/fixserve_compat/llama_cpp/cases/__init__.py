"""Every case for llama-cpp-python."""

from fixserve_compat.llama_cpp.cases import adapters, crashes, grammars, requests, state

CASES = [*state.CASES, *grammars.CASES, *requests.CASES, *adapters.CASES, *crashes.CASES]
