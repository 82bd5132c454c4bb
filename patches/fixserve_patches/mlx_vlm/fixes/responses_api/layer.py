"""The server keeps its own store, its summaries and the tools that it can describe."""

from fixserve_patches.features.apis.responses_layer import ResponsesApi

_TOOLS = ("shell", "apply_patch")


class OwnResponses(ResponsesApi):
    server_stores = True
    private_events = ("response.prompt_progress", "response.generation_progress")
    own_kinds = (
        *(f"{tool}{ending}" for tool in _TOOLS for ending in ("", "_call", "_call_output")),
        *("compaction", "compaction_trigger"),
    )
