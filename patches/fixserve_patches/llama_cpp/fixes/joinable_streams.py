"""With a named tool_choice, SDKs join a stream's calls to a name and an id that repeat.

Sends each once.
"""

from fixserve import Exchange, ModuleFix, ReplyEditor
from fixserve_patches.shared.joinable_streams import say_each_thing_once


def _with_tools(exchange: Exchange) -> ReplyEditor | None:
    body = exchange.request.body
    return say_each_thing_once(exchange) if body.get("tools") or body.get("functions") else None


FIX = ModuleFix(__name__, serving=True, reply_hooks=(_with_tools,))
