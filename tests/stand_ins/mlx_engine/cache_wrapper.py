"""Only the names that the fixes ask for. This stand-in always batches."""

from mlx_lm.models.cache import LRUPromptCache


class CacheWrapper:
    def __init__(self):
        self._live_tokens, self._history = None, LRUPromptCache()

    def _prefill_cache(self, model):
        raise NotImplementedError("this stand-in always batches")
