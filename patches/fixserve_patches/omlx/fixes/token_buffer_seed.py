"""Penalties see only the prompt's last token, so the model repeats what was said before.

Shows logits processors the whole conversation, whether it was computed, cached or read sparsely.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx.adapter.core import Processors, Sampler
from fixserve_patches.mlx.processors import Seed
from fixserve_patches.omlx.adapter import scheduler

_REPORT = "https://github.com/jundot/omlx/issues/960"
FIX = ModuleFix(__name__, affects="<0.4.2", links=[_REPORT], seams=scheduler.PROMPT)


@FIX.after(scheduler.preparing_to_sample)
def _seed(
    result: tuple[Sampler, Processors], /, request: scheduler.Request | None = None
) -> tuple[Sampler, Processors]:
    sampler, processors = result
    if request is None or not processors:
        return result
    return sampler, Seed(request.prompt_token_ids, FIX.id).applied_to(processors)
