"""Keeps the model from calling a tool in place of its summary."""

from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.paths import Body
from fixserve_patches.gateway.compaction import Compaction
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.template import markup_of
from fixserve_patches.shared.tool_calls.frames import FRAMES


class LlamaServerCompaction(Compaction):
    """Bans each token that opens a call. With no call allowed, the server would give it as text."""

    async def against_calls(self, request: GatewayRequest) -> Body:
        markup = await markup_of(self.child, request)
        reader = Reader(self.child, request, blame=False)
        openings = (*FRAMES, *markup.openings_of_calls)
        spellings = [await reader.tokenize(opening, whole=False) for opening in openings]
        banned = [[tokens[0], False] for tokens in spellings if len(tokens) == 1]
        return {**await super().against_calls(request), "logit_bias": banned}
