"""The server makes the `n` choices of a request side by side, and sends them in one reply."""

from collections.abc import Callable

from fixserve.gateway.backend import Call, Relay, Sink
from fixserve_patches.gateway.choices.splitting import EachChoice, HoldingSink
from fixserve_patches.llama_server.adapter.dialects import Chat
from fixserve_patches.llama_server.adapter.prompts import choices_of


async def relay_each_choice(
    call: Call, sink: Sink, onward: Relay, new_sink: Callable[[Sink], HoldingSink]
) -> None:
    """Send the request on, and pass each choice of its reply through a new sink."""
    has_choices = isinstance(call.dialect, Chat) and choices_of(call.body) > 1
    holding = EachChoice(sink, call, new_sink) if has_choices else new_sink(sink)
    await onward(call, holding)
    await holding.finish()
