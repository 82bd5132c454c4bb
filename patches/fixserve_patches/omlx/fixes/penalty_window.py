"""Penalties look back 20 tokens, which is too few to stop a loop, and nothing changes that.

The penalty_window setting gives their window, unless oMLX passes one of its own.
"""

from typing import Any

from fixserve import Changes, ModuleFix
from fixserve.host.activation import current_settings
from fixserve_patches.omlx.adapter import scheduler
from fixserve_patches.shared.checks.penalties import WINDOW_OF, tokens_in

FIX = ModuleFix(__name__)


@FIX.before(scheduler.making_penalties)
def _widen(**given: Any) -> Changes:
    window = current_settings().penalty_window
    if window is None:
        return None
    return {
        window_name: tokens_in(window)
        for penalty_name, window_name in WINDOW_OF.items()
        if given.get(penalty_name) and window_name not in given
    }
