"""Applies a guide's masks to MLX's logits. llguidance's own helper needs Metal."""

from collections.abc import Collection
from copy import copy
from typing import Any

from fixserve import attached, record, refusal, set_note
from fixserve_patches.mlx.adapter.core import Processor, mx
from fixserve_patches.shared.constraints.guide import Guide
from fixserve_patches.shared.constraints.plan import OutputConstraints
from fixserve_patches.shared.constraints.relaxing import llguidance

# After a rejected draft, only the last few of the tokens that are left can differ.
_OVERLAP = 4


def vocabulary_of(tokenizer: Any, ends: Collection[int]) -> Any:
    """It takes about a second, once for each model."""

    def build() -> object:
        backend = copy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        return llguidance.LLTokenizer(backend.to_str(), eos_token=sorted(ends))

    try:
        return attached(tokenizer, "vocabulary", build)
    except (ImportError, AttributeError, ValueError) as error:
        raise UnguidedError(f"llguidance cannot read this model's tokenizer ({error})") from None


class UnguidedError(Exception):
    """The reply cannot be constrained."""


def go_on_unguided(fix_id: str, constraints: OutputConstraints, why: UnguidedError) -> None:
    """Refuses a request that needs a grammar. A strict call can still be checked afterwards."""
    set_note(fix_id, f"Nothing is enforced, as {why}.")
    if constraints.schema is not None or constraints.tool_options.requires:
        param = "tool_choice" if constraints.tool_options.requires else "response_format"
        raise refusal(fix_id, param, f"{param} cannot be enforced, as {why}. Leave it out.")
    record(fix_id, "warned", "a reply is not constrained")


def guided(guide: Guide) -> Processor:
    start: list[int] = []

    def follow(seen: Any) -> None:
        start[:] = start or [len(seen)]
        same = max(min(len(seen) - start[0], len(guide.tokens)) - _OVERLAP, 0)
        latest = seen[start[0] + same :].tolist()
        for place, token in enumerate(latest, same):
            if guide.tokens[place : place + 1] != [token]:
                guide.keep(place)
                guide.accept(token)
        guide.keep(same + len(latest))

    def process(seen: Any, logits: Any) -> Any:
        if not guide.is_constant:
            # Any token may start a call, so the last one has to be waited for, also in free
            # text. Meanwhile the device can already run the model on it.
            mx.async_eval(logits)
            follow(seen)
        if (mask := guide.mask()) is None:
            return logits
        packed: Any = memoryview(mask)
        bits = mx.array(packed)[:, None] & mx.array([1, 2, 4, 8, 16, 32, 64, 128], mx.uint8)
        allowed, size = bits.reshape(-1), logits.shape[-1]
        allowed = mx.pad(allowed, (0, max(size - allowed.size, 0)))[:size]
        return mx.where(allowed, logits, -mx.inf)

    return process
