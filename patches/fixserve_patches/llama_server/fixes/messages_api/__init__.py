"""Serves Messages from chat completions, so that all other fixes hold for them."""

from typing import Any

from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body
from fixserve_patches.gateway.messages_api import MessagesApi
from fixserve_patches.llama_server.adapter.edge import LlamaServerEdge
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.llama_server.fixes.model_list import with_context_sizes
from fixserve_patches.shared.history.content import joined

# This is the default of the server's own route.
_USUAL_MAX_TOKENS = 4096


class LlamaServerMessages(LlamaServerEdge, MessagesApi):
    """Gives the model the prompt that the server's own route would."""

    tells_prompt_size = "return_progress"

    def for_server(self, chat: dict[str, Any], given: Body) -> Body:
        chat["messages"] = [self._with_joined_text(message) for message in chat["messages"]]
        chat.setdefault("max_tokens", _USUAL_MAX_TOKENS)
        return super().for_server(chat, given)

    async def listing(self, headers: Headers) -> Body:
        return await with_context_sizes(self.child, headers, await super().listing(headers))

    def _with_joined_text(self, message: Body) -> Body:
        """Return a system prompt or a tool's result with its blocks of text as one string."""
        content = message["content"]
        if message["role"] not in ("system", "tool") or not isinstance(content, list):
            return message
        has_references = any(part["type"] == "tool_reference" for part in content)
        if has_references and not is_numbered(self.backend.version):
            return {**message, "content": [_with_tool_name(part) for part in content]}
        return {**message, "content": joined(content, "")}


def _with_tool_name(part: Body) -> Body:
    """Return a reference to a deferred tool as the server's chat completions take it."""
    return {**part, "name": part.get("tool_name", "")} if part["type"] == "tool_reference" else part
