"""A new request cuts off the stream that is running.

Turns interrupt_requests off, unless a flag, a variable or a config file sets it.
"""

from typing import Any

from fixserve import Changes, ModuleFix
from fixserve_patches.llama_cpp.adapter.upstream import APP

FIX = ModuleFix(__name__, serving=True)


@FIX.before(APP.function("set_server_settings"))
def _set_settings(server_settings: Any) -> Changes:
    if "interrupt_requests" in server_settings.model_fields_set:
        return None
    return {"server_settings": server_settings.model_copy(update={"interrupt_requests": False})}
