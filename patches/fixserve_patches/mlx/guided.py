"""Applies a guide's masks to MLX's logits. llguidance's own helper needs Metal."""

from collections.abc import Collection
from copy import copy
from typing import Any

from fixserve import record, refusal, set_note
from fixserve_patches.mlx.adapter.core import Array, Processor, mx
from fixserve_patches.mlx.tokenizer_state import tokenizer_state
from fixserve_patches.shared.constraints.guide import Guide
from fixserve_patches.shared.constraints.plan import OutputConstraints
from fixserve_patches.shared.constraints.relaxing import llguidance

# After a rejected draft, only the last few of the tokens that are left can differ.
_OVERLAP = 4


def vocabulary_of(tokenizer: Any, ends: Collection[int]) -> Any:
    """Return llguidance's view of a tokenizer, with the tokens that end a reply.

    To build it takes about a second, so that is done once for each model.
    """
    state = tokenizer_state(tokenizer)
    if state.vocabulary is None:
        try:
            backend = copy(tokenizer.backend_tokenizer)
            backend.no_padding()
            backend.no_truncation()
            state.vocabulary = llguidance.LLTokenizer(backend.to_str(), eos_token=sorted(ends))
        except (ImportError, AttributeError, ValueError) as error:
            why = f"llguidance cannot read this model's tokenizer ({error})"
            raise UnguidedError(why) from None
    return state.vocabulary


class UnguidedError(Exception):
    """The reply cannot be constrained."""


def go_on_unguided(fix_id: str, constraints: OutputConstraints, why: UnguidedError) -> None:
    """Refuse a request that needs a grammar. A strict call can still be checked afterwards."""
    set_note(fix_id, f"Nothing is enforced, as {why}.")
    if constraints.schema is not None or constraints.tool_options.requires:
        param = "tool_choice" if constraints.tool_options.requires else "response_format"
        raise refusal(fix_id, param, f"{param} cannot be enforced, as {why}. Leave it out.")
    record(fix_id, "warned", "a reply is not constrained")


def guided(guide: Guide) -> Processor:
    """Return a logits processor that leaves only the tokens that the guide allows."""
    prompt_length: int | None = None

    def process(seen: Any, logits: Any) -> Any:
        nonlocal prompt_length
        if not guide.is_constant:
            # Any token may start a call, so the last one has to be waited for, also in free
            # text. Meanwhile the device can already run the model on it.
            mx.async_eval(logits)
            if prompt_length is None:
                prompt_length = len(seen)
            _catch_up(guide, seen, prompt_length)
        mask = guide.mask()
        if mask is None:
            return logits
        return mx.where(_unpacked(mask, logits.shape[-1]), logits, -mx.inf)

    return process


def _catch_up(guide: Guide, seen: Any, prompt_length: int) -> None:
    """Bring the guide to the reply's tokens, which follow the prompt in `seen`."""
    in_both = min(len(seen) - prompt_length, len(guide.tokens))
    unchanged = max(in_both - _OVERLAP, 0)
    latest = seen[prompt_length + unchanged :].tolist()
    for place, token in enumerate(latest, unchanged):
        if place >= len(guide.tokens) or guide.tokens[place] != token:
            guide.keep(place)
            guide.accept(token)
    guide.keep(unchanged + len(latest))


def _unpacked(mask: Any, size: int) -> Array:
    """Return an entry for each of `size` tokens, from a mask that has a bit for each."""
    packed: Any = memoryview(mask)
    bits = mx.array(packed)[:, None] & mx.array([1, 2, 4, 8, 16, 32, 64, 128], mx.uint8)
    allowed = bits.reshape(-1)
    return mx.pad(allowed, (0, max(size - allowed.size, 0)))[:size]
