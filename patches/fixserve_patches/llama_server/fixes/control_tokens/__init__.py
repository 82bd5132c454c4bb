"""Finds the control tokens that a tool's result spells, and keeps them from being read as such."""

import re
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field

from cachetools import LRUCache

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import mentions, off_loop, whole_body, with_whole_body
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.instance import chosen_instance
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.fixes.control_tokens.as_tokens import HAS_BREAKS
from fixserve_patches.shared.history import content
from fixserve_patches.shared.history.control_tokens import ControlTokens, results_in, tags_in

_RESULT = re.compile(rb'"(tool|function)"')
# Unlike "[0]" or "<=>", this is no token that plain text could have too.
_NAMED_TAG = re.compile(r"<.*[a-z]{3}.*>")
_REMEMBERED_TAGS = 2**16


@dataclass
class _Tags:
    """Holds, for each tag that a result has had, whether it is a control token."""

    is_control: LRUCache[str, bool] = field(default_factory=lambda: LRUCache(_REMEMBERED_TAGS))


class Breaks(Layer):
    """Puts a break into each such spelling. `AsTokens` takes it out again."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.is_chat and mentions(request, _RESULT)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        body = await whole_body(request)
        if content.is_well_formed(body.get("messages")):
            request = await self._with_breaks(request, body)
        async for chunk in call_next(request):
            yield chunk

    async def _with_breaks(self, request: GatewayRequest, body: Body) -> GatewayRequest:
        is_large = bool(request.bulk)
        tags = await off_loop(is_large, tags_in, "\n".join(results_in(body["messages"])))
        control = await self._control_tokens_among(tags, request)
        if not control:
            return request
        record(self.fix_id, "repaired", "kept a control token in a tool's result as text")
        messages = await off_loop(is_large, ControlTokens(control, (), "").broken, body["messages"])
        changed = await with_whole_body(request, {**body, "messages": messages})
        return changed.with_fields(**{HAS_BREAKS: True})

    async def _control_tokens_among(self, tags: set[str], request: GatewayRequest) -> set[str]:
        instance = chosen_instance(request)
        known = instance.state.get(_Tags).is_control
        control = {tag for tag in tags if known.get(tag)}
        new = [tag for tag in tags if tag not in known]
        if not new:
            return control
        reader = Reader(self.child, request, blame=False)
        whole = await _single_tokens(reader, new, parse_special=True)
        plain = await _single_tokens(reader, whole, parse_special=False) if whole else set()
        template = instance.setup.chat_template
        of_template = {tag for tag in plain if tag in template and _NAMED_TAG.fullmatch(tag)}
        control |= (whole - plain) | of_template
        if reader.is_reliable:
            known.update({tag: tag in control for tag in new})
        return control


async def _single_tokens(reader: Reader, tags: Collection[str], *, parse_special: bool) -> set[str]:
    """Return those of the tags that the server makes one token of."""
    options = {"with_pieces": True, "parse_special": parse_special}
    # The server refuses the whole question over one lone surrogate.
    text = "\n".join(tags).encode(errors="replace").decode()
    tokens = await reader.tokenize(text, whole=False, **options)
    return {token["piece"] for token in tokens if isinstance(token["piece"], str)} & set(tags)
