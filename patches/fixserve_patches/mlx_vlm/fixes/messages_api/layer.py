"""Says a message's thinking and its stop sequences in the server's own fields."""

from typing import Any

from fixserve.host.selection import covers
from fixserve.protocol.paths import Body, at
from fixserve.protocol.translation import TELL_STOP
from fixserve_patches.gateway.messages_api import MessagesApi
from fixserve_patches.mlx_vlm.adapter.answer_stops import ANSWER_STOPS
from fixserve_patches.mlx_vlm.adapter.upstream import STAGED
from fixserve_patches.shared.thinking.options import AS_THE_TEMPLATE_DOES


class MlxVlmMessages(MessagesApi):
    """Serves the routes that the server has without `/v1` too."""

    added_routes = (*MessagesApi.added_routes, "/messages", "/messages/count_tokens")
    takes_any_type = True

    def for_server(self, chat: dict[str, Any], given: Body) -> Body:
        if (is_on := at(chat, ("chat_template_kwargs", "enable_thinking"))) is not None:
            chat.setdefault("enable_thinking", is_on)
        chat[AS_THE_TEMPLATE_DOES] = True
        if covers(STAGED, self.backend.version) and chat.pop(TELL_STOP, False):
            chat[ANSWER_STOPS] = chat.pop("stop")
        return super().for_server(chat, given)
