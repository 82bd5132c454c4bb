"""Reads llama-cpp-python's own disk cache. It runs inside that environment."""


def token_counts(folder: str) -> list[list[int]]:
    """Return, for each stored state, its length and the number of token ids in its buffer."""
    from llama_cpp import LlamaDiskCache

    cache = LlamaDiskCache(folder).cache
    states = [cache[key] for key in cache.iterkeys()]
    return [[int(state.n_tokens), int((state.input_ids != 0).sum())] for state in states]
