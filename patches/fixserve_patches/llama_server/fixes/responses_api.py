"""Serves Responses from chat completions, so that all other fixes hold for them."""

from fixserve_patches.gateway.responses_api import ResponsesApi
from fixserve_patches.llama_server.adapter.edge import LlamaServerEdge


class LlamaServerResponses(LlamaServerEdge, ResponsesApi):
    """Gives the model the prompt that the server's own route would."""
