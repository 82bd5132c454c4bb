"""Injects the faults of mlx-lm's cases into mlx-vlm's Gemma 4."""

from importlib import import_module
from typing import Any

from fixserve_compat.mlx_lm.inside.faults import Injector

BATCH_OF = "a step of the model for rows:"


def inject(fault: str, once: bool = False) -> None:
    """Prepare a server of the tiny Gemma 4, and log the number of rows in each step.

    The fault "none" only slows the model while it is armed.
    """
    injector = Injector(fault, once)
    model: Any = import_module("mlx_vlm.models.gemma4.language").LanguageModel
    forward = model.__call__

    def faulty_forward(self: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        outputs = []

        def run() -> Any:
            outputs.append(forward(self, inputs, *args, **kwargs))
            return outputs[0].logits

        print(f"{BATCH_OF} {len(inputs)};", flush=True)
        logits = injector.forward(run, inputs)
        outputs[0].logits = logits
        return outputs[0]

    model.__call__ = faulty_forward


def let_ranks_take_llama() -> None:
    """Have each rank keep the whole of a Llama, since the scripted one has one head."""
    llama: Any = import_module("mlx_vlm.models.llama")
    llama.Model.shard = lambda model, group=None: None
    llama.validate_sharding = lambda config, count: None
