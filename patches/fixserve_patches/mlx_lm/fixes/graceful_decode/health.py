"""Knows whether the server can generate, by trying when there is reason to doubt it."""

import math
import time

from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx_lm.adapter import types, upstream

LOADING = "the model is loading"
NOT_LOADED = "the model did not load"
_PROBE_INTERVAL_SECONDS = 1.0


class Health:
    """The server's health. `problem` is None while all is well. One thread changes it."""

    def __init__(self, provider: types.ModelProvider) -> None:
        self._provider = provider
        self._probed_at = 0.0
        self.problem: str | None = LOADING

    def refresh(self) -> None:
        """Note that the model has loaded, and test it now and then while it has a problem."""
        if self.problem is LOADING:
            self.problem = None
        elif self.problem and time.monotonic() - self._probed_at > _PROBE_INTERVAL_SECONDS:
            self.probe()

    def probe(self) -> None:
        """Run the model on one token, to tell a bad request from a broken server."""
        model = self._provider.model
        if model is None:
            return
        try:
            logits = model(mx.array([[0]]), cache=upstream.new_cache(model))
            works = math.isfinite(mx.logsumexp(logits.astype(mx.float32)).item().real)
            self.problem = None if works else "the model's output is not numbers"
        except Exception as error:
            self.problem = f"the model fails on a test prompt with {type(error).__name__}: {error}"
        self._probed_at = time.monotonic()
