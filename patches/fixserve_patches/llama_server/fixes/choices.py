"""The server makes as many choices as it has slots, and reads their prompt only once."""

from fixserve.gateway.request import GatewayRequest
from fixserve_patches.gateway.choices import MAX_CHOICES, choices_wanted
from fixserve_patches.gateway.choices.layer import Choices
from fixserve_patches.llama_server.adapter import dialects, prompts
from fixserve_patches.llama_server.adapter.instance import chosen_instance


class ChoicesBeyondSlots(Choices):
    """Asks for the choices in turn only where the server would refuse their number."""

    def applies_to(self, request: GatewayRequest) -> bool:
        count = choices_wanted(request.body)
        is_plain = (
            isinstance(request.dialect, dialects.Completions) and "n_cmpl" not in request.body
        )
        if not is_plain or count > MAX_CHOICES or prompts.choices_of(request.body) > count:
            return False
        return count > chosen_instance(request).setup.slots
