"""Injects into the real server the faults that no request causes on a CPU.

A fault fires only while the file `armed` exists in the server's folder.
"""

import os
import time
from importlib import import_module
from typing import Any

ARMED = "armed"
MARKER = 29106  # " zebra": the token that sets a fault off
FIRED = "injected fault fired"
OUT_OF_MEMORY = "[metal::malloc] Attempting to allocate 68719476736 bytes (injected)"

_LARGEST_STEP_THAT_FITS = 64
_PAUSE_SECONDS = 0.025


class Injector:
    """Stands around a model's forward pass and its sampler, and makes them fail on the marker."""

    def __init__(self, fault: str, once: bool) -> None:
        self._fault = fault
        self._once = once
        self._fired = False
        self._rows = 0

    def _fires(self, *faults: str) -> bool:
        """Return whether the chosen fault is one of these, and may fire now."""
        is_spent = self._once and self._fired
        return self._fault in faults and os.path.exists(ARMED) and not is_spent

    def _fire(self) -> None:
        self._fired = True
        print(f"{FIRED} in a batch of {self._rows}", flush=True)

    def forward(self, run: Any, inputs: Any) -> Any:
        import mlx.core as mx

        self._rows = inputs.shape[0]
        if os.path.exists(ARMED) and not self._fired:
            time.sleep(_PAUSE_SECONDS)  # so that the requests of a case are sure to overlap
        marked = (inputs == MARKER).any(axis=1)
        too_large = self._fires("large steps") and inputs.shape[1] > _LARGEST_STEP_THAT_FITS
        if too_large or (self._fires("memory") and marked.any().item()):
            self._fire()
            raise RuntimeError(OUT_OF_MEMORY)
        if self._fires("everything") or (self._fires("exception") and marked.any().item()):
            self._fire()
            raise RuntimeError("injected failure")
        logits = run()
        if self._fires("nan") and marked.any().item():
            self._fire()
            return mx.where(marked[:, None, None], mx.nan, logits)
        return logits

    def sample(self, sampled: Any, vocabulary_size: int) -> Any:
        import mlx.core as mx

        if self._fires("id past the vocabulary", "huge id") and (sampled == MARKER).any().item():
            self._fire()
            bad = 2**31 + 5 if self._fault == "huge id" else vocabulary_size + 7
            return mx.where(sampled == MARKER, mx.array(bad, mx.uint32), sampled)
        return sampled


def inject(fault: str, once: bool = False) -> None:
    """Prepare a server of the dense model. The fault "none" only slows it while it is armed."""
    injector = Injector(fault, once)
    server: Any = import_module("mlx_lm.server")
    model = import_module("mlx_lm.models.llama").Model
    forward = model.__call__
    make_sampler = server._make_sampler

    def faulty_forward(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return injector.forward(lambda: forward(self, inputs, *args, **kwargs), inputs)

    def faulty_sampler(*args: Any) -> Any:
        sampler = make_sampler(*args)

        def sample(logprobs: Any) -> Any:
            return injector.sample(sampler(logprobs), logprobs.shape[-1])

        sample.__dict__.update(vars(sampler))
        return sample

    model.__call__ = faulty_forward
    server._make_sampler = faulty_sampler
    # The server looks for new requests twice a second, which is long for a tiny model.
    server.TimeBudget.__init__.__defaults__ = (0.02, *server.TimeBudget.__init__.__defaults__[1:])
