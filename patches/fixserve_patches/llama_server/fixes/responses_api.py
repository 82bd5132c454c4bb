"""Serves Responses from chat completions where the server's own route hides the prompt."""

from fixserve.gateway.backend import Call
from fixserve_patches.gateway.apis.responses_layer import ResponsesApi
from fixserve_patches.llama_server.adapter.instance import setup_of
from fixserve_patches.llama_server.adapter.version import is_numbered


class LlamaServerResponses(ResponsesApi):
    """Builds up to 9222 cannot count a prompt of that route, so its tokens are not known.

    A model that needs checkpoints would get none, and a fully cached prompt would abort it.
    """

    async def uses_own_route(self, call: Call) -> bool:
        if not is_numbered(self.backend.version):
            return True
        return not (await setup_of(self.link, call)).cannot_trim
