"""Functions that run in llama-cpp-python's own Python, for the tests of grammars."""

import ctypes
import importlib

from fixserve_compat.llama_cpp.serving import load


def accepted(path, grammar, limit):
    """Return the numbers of letters between "<" and ">" that the grammar accepts, below `limit`."""
    native = importlib.import_module("llama_cpp.llama_cpp")
    expand = importlib.import_module("fixserve_patches.shared.grammar.bounds").expand_large_bounds
    llama = load(path)
    opening, letter, closing = (llama.tokenize(text)[0] for text in (b"<", b"a", b">"))
    sampler = native.llama_sampler_init_grammar(
        llama._model.vocab, expand(grammar).encode(), b"root"
    )
    assert sampler

    def allows(token):
        data = native.llama_token_data(token, 0.0, 0.0)
        native.llama_sampler_apply(
            sampler, ctypes.byref(native.llama_token_data_array(ctypes.pointer(data), 1, -1, False))
        )
        return data.logit == 0

    lengths = []
    native.llama_sampler_accept(sampler, opening)
    for count in range(limit):
        if allows(closing):
            lengths.append(count)
        if not allows(letter):
            break
        native.llama_sampler_accept(sampler, letter)
    return lengths


def parses(path, grammars):
    native = importlib.import_module("llama_cpp.llama_cpp")
    llama = load(path)
    return [
        bool(native.llama_sampler_init_grammar(llama._model.vocab, grammar.encode(), b"root"))
        for grammar in grammars
    ]
