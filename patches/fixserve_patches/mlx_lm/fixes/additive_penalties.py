"""presence_penalty and frequency_penalty are silently ignored.

Applies them, with the windows and the default of later releases.
"""

from fixserve import ModuleFix, current_exchange
from fixserve_patches.mlx.adapter.core import Processor
from fixserve_patches.mlx.processors import additive_penalties
from fixserve_patches.mlx_lm.adapter import server, types
from fixserve_patches.mlx_lm.adapter.state import submission_of

FIX = ModuleFix(__name__, affects="<0.31")


@FIX.before(server.submitting)
def _note_penalties(generation_args: types.GenerationArguments) -> None:
    exchange = current_exchange()
    if exchange is None:
        return
    # These are plain values and not yet processors, because the other ranks are sent a copy.
    submission_of(generation_args).penalties = {
        name: value
        for name, value in exchange.request.body.items()
        if name.startswith(("presence_", "frequency_"))
    }


@FIX.after(server.making_processors)
def _add_penalties(result: list[Processor], /, args: types.GenerationArguments) -> list[Processor]:
    return result + additive_penalties(submission_of(args).penalties)
