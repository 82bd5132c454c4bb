"""A second request waits for the first, unless the user asked for interruptions."""

from typing import Any

from fixserve import Fix
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.llama_cpp.adapter.upstream import APP

ID = "llama-cpp.queue-requests"


def _set_settings(wrapped: Wrapped[object], _: None, /, server_settings: Any) -> None:
    if "interrupt_requests" not in server_settings.model_fields_set:
        server_settings = server_settings.model_copy(update={"interrupt_requests": False})
    wrapped(server_settings)


FIX = Fix(
    id=ID,
    symptom="A new request cuts off the stream that is running.",
    remedy="Turns interrupt_requests off, unless a flag, a variable or a config file sets it.",
    serving=True,
    wraps=(APP.wrap("set_server_settings", _set_settings, "server_settings"),),
)
