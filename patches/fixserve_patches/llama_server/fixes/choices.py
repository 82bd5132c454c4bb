"""The server makes as many choices as it has slots, and reads their prompt only once."""

from fixserve.gateway.backend import Call
from fixserve_patches.gateway.choices import MAX_CHOICES
from fixserve_patches.gateway.choices.layer import Choices
from fixserve_patches.llama_server.adapter import dialects, prompts
from fixserve_patches.llama_server.adapter.instance import setup_of


class ChoicesBeyondSlots(Choices):
    async def is_needed(self, call: Call, count: int) -> bool:
        is_plain = isinstance(call.dialect, dialects.Completions) and "n_cmpl" not in call.body
        if not is_plain or count > MAX_CHOICES or prompts.choices_of(call.body) > count:
            return False
        return count > (await setup_of(self.link, call)).slots
