"""Builds the request that goes on from the text that a client already has."""

from collections.abc import Sequence
from typing import NamedTuple

from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.collecting import joined_reasoning, joined_text
from fixserve.protocol.events import Event, Reasoning, Text
from fixserve.protocol.openai import prefilled
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.instance import setup_of
from fixserve_patches.llama_server.adapter.prompts import choices_of
from fixserve_patches.llama_server.adapter.reader import Reader

_CONSTRAINTS = ("grammar", "json_schema", "response_format")


class Continuation(NamedTuple):
    """A request that goes on. With `same_tokens`, its text reads back as it was generated."""

    request: GatewayRequest
    generated: int
    added_to_prompt: int
    same_tokens: bool


def is_constrained(body: Body) -> bool:
    """Return whether a grammar holds for the whole reply."""
    is_forced = body.get("tool_choice") not in (None, "auto", "none", {"type": "auto"})
    return is_forced or any(body.get(name) for name in _CONSTRAINTS)


async def continuation(
    child: ChildClient, request: GatewayRequest, events: Sequence[Event]
) -> Continuation | None:
    """Return the way to go on after these events. There is none in a grammar or a tool call."""
    body = request.body
    if is_constrained(body) or choices_of(body) > 1:
        return None
    setup = await setup_of(child, request)
    pieces = [event.text for event in events if isinstance(event, (Text, Reasoning))]
    if setup.has_grammar or not pieces or len(pieces) < len(events):
        return None
    reader = Reader(child, request, blame=False)
    before = await reader.source(body)
    if before is None:
        return None
    reasoning = joined_reasoning(events)
    content = joined_text(events)
    if request.is_chat:
        continued = prefilled(body, reasoning, content)
        after = await reader.source(continued)
        # The template must add the text to the prompt as it stands, and do nothing else.
        adds = isinstance(after, str) and after.startswith(str(before)) and reasoning in after
        if not (adds and str(after).endswith(content or reasoning)):
            return None
    else:
        after = before + content if isinstance(before, str) else [*before, content]
        continued = {**body, "prompt": after}
    start = len(await reader.tokenize(before, whole=True))
    tokens = await reader.tokenize(after, whole=True, with_pieces=True)
    if not start or (setup.context and len(tokens) >= setup.context - 1):
        return None
    limit = setup.token_limit if request.limit is None else request.limit
    if limit is not None:
        if limit <= len(pieces):
            return None
        continued = request.dialect.limited(continued, limit - len(pieces))
    # The parser drops space before reasoning, so what was generated there cannot be told.
    same_tokens = not reasoning and [token["piece"] for token in tokens[start:]] == pieces
    return Continuation(request.with_body(continued), len(pieces), len(tokens) - start, same_tokens)
