"""A tool's result that spells a control token, as a template's source does, ends its turn there.

Gives the model that spelling as plain text.
"""

from typing import Any

from fixserve import Changes, ModuleFix, current_exchange
from fixserve_patches.mlx.adapter.core import as_list, mx
from fixserve_patches.mlx.control_tokens import break_in, control_tokens_of
from fixserve_patches.mlx_vlm.adapter import generation, server, upstream
from fixserve_patches.shared.history import content
from fixserve_patches.shared.history.control_tokens import BREAK, places_of_breaks

FIX = ModuleFix(__name__, serving=True, affects=upstream.STAGED)


@FIX.before(server.rendering)
def _put_in_breaks(processor: object, prompt: Any) -> Changes:
    if current_exchange() is None or not content.is_well_formed(prompt):
        return None
    messages = control_tokens_of(upstream.tokenizer_of(processor), processor).broken(prompt)
    if messages is prompt:
        return None
    FIX.record("repaired", "kept a control token in a tool's result as text")
    return {"prompt": messages}


@FIX.after(generation.preparing_inputs)
def _take_out_breaks(result: Any, /, processor: object, prompts: object = None) -> object:
    """Take the breaks out of the token ids, and of each input that has an entry for each token."""
    if not (isinstance(prompts, str) and BREAK in prompts):
        return None
    shape = result["input_ids"].shape
    tokens = as_list(result["input_ids"].reshape(-1))
    places = places_of_breaks(tokens, break_in(upstream.tokenizer_of(processor)))
    kept = mx.array([index for index in range(len(tokens)) if index not in places])
    return {
        name: mx.array(value)[..., kept] if getattr(value, "shape", None) == shape else value
        for name, value in result.items()
    }
