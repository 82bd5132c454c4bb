"""A tool's result that spells a control token, as a template's source does, ends its turn there.

Gives the model that spelling as plain text.
"""

from typing import Any

from fixserve import ModuleFix, Proceed
from fixserve_patches.mlx.control_tokens import break_in, control_tokens_of
from fixserve_patches.mlx_lm.adapter import server
from fixserve_patches.shared.history import content
from fixserve_patches.shared.history.control_tokens import without_breaks

FIX = ModuleFix(__name__)


@FIX.at(server.taken_up)
def _put_in_breaks(job: server.Job) -> None:
    given: list[Any] = job.request.messages
    if job.request.request_type != "chat" or not content.is_well_formed(given):
        return
    # A prompt with an image is tokenized elsewhere, and the breaks would stay in it.
    if getattr(job.provider, "processor", None) and content.has_images(given, ("user", "tool")):
        return
    messages = control_tokens_of(job.tokenizer).broken(given)
    if messages is not given:
        FIX.record("repaired", "kept a control token in a tool's result as text")
        job.request.messages = [dict(message) for message in messages]
        job.has_breaks = True


@FIX.around(server.rendering)
def _take_out_breaks(proceed: Proceed[Any], tokenizer: Any, /) -> object:
    job = server.current_job()
    prompt = proceed()
    if job is None or not job.has_breaks or isinstance(prompt, str):
        return prompt
    return without_breaks(prompt, break_in(tokenizer))
