"""presence_penalty and frequency_penalty are silently ignored.

Applies them, with the windows and the default of later releases.
"""

from fixserve import ModuleFix, current_exchange
from fixserve_patches.mlx.adapter.core import Processor
from fixserve_patches.mlx.processors import additive_penalties
from fixserve_patches.mlx_lm.adapter.server import making_processors, submitting

FIX = ModuleFix(__name__, affects="<0.31")


@FIX.before(submitting)
def _submit(generation_args: object) -> None:
    # Plain values, because the other ranks are sent a copy.
    body = exchange.request.body if (exchange := current_exchange()) else {}
    names = (name for name in body if name.startswith(("presence_", "frequency_")))
    vars(generation_args)["fixserve_penalties"] = {name: body[name] for name in names}


@FIX.after(making_processors)
def _add(result: list[Processor], /, args: object) -> list[Processor]:
    return result + additive_penalties(getattr(args, "fixserve_penalties", {}))
