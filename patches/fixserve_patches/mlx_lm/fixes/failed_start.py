"""With a mistyped --model, the server keeps running and answers nothing.

Ends it with the cause.
"""

import os

from fixserve import ModuleFix, Proceed
from fixserve.records import logger
from fixserve_patches.mlx_lm.adapter import server
from fixserve_patches.shared.command_line import is_on_the_command_line

FIX = ModuleFix(__name__, affects=">=0.31.3")


@FIX.around(server.loading_default)
def _load_default(proceed: Proceed[None], /) -> None:
    try:
        proceed()
    except Exception as error:
        if not is_on_the_command_line("--model"):  # an app that embeds the server must live
            raise
        cause = f"{type(error).__name__}: {error}"
        logger.error("fixserve: the model did not load (%s). Check --model.", cause)
        os._exit(1)  # this is not the main thread
