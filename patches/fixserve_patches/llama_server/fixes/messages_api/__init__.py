"""Serves Messages from chat completions, so that all other fixes hold for them."""

from typing import Any

from fixserve.protocol.paths import Body, at
from fixserve_patches.gateway.messages_api import MessagesApi
from fixserve_patches.llama_server.adapter.edge import LlamaServerEdge
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.shared.history.content import joined

# These are the defaults of the server's own route.
_USUAL_MAX_TOKENS = 4096
_USUAL_THINKING_BUDGET = 10_000


class LlamaServerMessages(LlamaServerEdge, MessagesApi):
    """Gives the model the prompt that the server's own route would."""

    tells_prompt_size = "return_progress"

    def for_server(self, chat: dict[str, Any], given: Body) -> Body:
        chat["messages"] = [self._with_joined_text(message) for message in chat["messages"]]
        chat.setdefault("max_tokens", _USUAL_MAX_TOKENS)
        # On its own route, `thinking` sets a budget and leaves the template alone.
        chat.pop("chat_template_kwargs", None)
        if given.get("chat_template_kwargs"):
            chat["chat_template_kwargs"] = given["chat_template_kwargs"]
        if at(given, ("thinking", "type")) == "enabled":
            budget = given["thinking"].get("budget_tokens")
            chat["thinking_budget_tokens"] = _USUAL_THINKING_BUDGET if budget is None else budget
        return super().for_server(chat, given)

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
