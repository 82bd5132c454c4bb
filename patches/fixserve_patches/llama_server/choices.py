"""The server makes as many choices as it has slots, and reads their prompt only once."""

from fixserve.gateway.exchange import Call
from fixserve_patches.choices import MAX_CHOICES
from fixserve_patches.choices.layer import Choices
from fixserve_patches.llama_server.continuation import choices_of
from fixserve_patches.llama_server.dialects import DIALECTS, Completions
from fixserve_patches.llama_server.setup import setup_of


class ChoicesBeyondSlots(Choices):
    async def is_needed(self, call: Call, count: int) -> bool:
        is_plain = isinstance(DIALECTS.get(call.route), Completions) and "n_cmpl" not in call.body
        if not is_plain or count > MAX_CHOICES or choices_of(call.body) > count:
            return False
        return count > (await setup_of(self.link, call)).slots
