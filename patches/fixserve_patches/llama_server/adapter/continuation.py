"""Builds the request that goes on from the text that a client already has."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fixserve.gateway.backend import Call, ChildClient
from fixserve.protocol.events import Event, Reasoning, Text
from fixserve.protocol.paths import at
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import setup_of
from fixserve_patches.llama_server.adapter.prompts import choices_of
from fixserve_patches.llama_server.adapter.reader import Reader

_CONSTRAINTS = ("grammar", "json_schema", "response_format")


class Continuation(NamedTuple):
    """A request that goes on. With `same_tokens`, its text reads back as it was generated."""

    call: Call
    generated: int
    added_to_prompt: int
    same_tokens: bool


def is_constrained(body: Mapping[str, Any]) -> bool:
    """Whether a grammar holds for the whole reply."""
    forced = body.get("tool_choice") not in (None, "auto", "none", {"type": "auto"})
    formatted = at(body, ("text", "format", "type")) not in (None, "text")
    return forced or formatted or any(body.get(name) for name in _CONSTRAINTS)


async def continuation(
    link: ChildClient, call: Call, parts: Sequence[Event]
) -> Continuation | None:
    """None where the server has no way to go on: in a grammar or a tool call, for one."""
    body, dialect, reader = call.body, DIALECTS[call.route], Reader(link, call, blame=False)
    if is_constrained(body) or choices_of(body) > 1:
        return None
    setup = await setup_of(link, call)
    said = [part for part in parts if isinstance(part, (Text, Reasoning))]
    if setup.has_grammar or not said or len(said) < len(parts):
        return None
    if (before := await reader.source(body)) is None:
        return None
    reasoning = "".join(part.text for part in said if isinstance(part, Reasoning))
    content = "".join(part.text for part in said if isinstance(part, Text))
    if dialect.is_chat:
        continued = dialect.prefilled(body, reasoning, content)
        after = await reader.source(continued) if continued else None
        # The template must add the text to the prompt as it stands, and do nothing else.
        adds = isinstance(after, str) and after.startswith(str(before)) and reasoning in after
        if continued is None or not adds or not str(after).endswith(content or reasoning):
            return None
    else:
        after = before + content if isinstance(before, str) else [*before, content]
        continued = {**body, "prompt": after}
    start = len(await reader.tokenize(before, whole=True))
    tokens = await reader.tokenize(after, whole=True, with_pieces=True)
    pieces = [token["piece"] for token in tokens]
    # Another dialect was rendered as a chat, and only the server can confirm that as its own way.
    counted = await reader.ask(dialect.counted_at, continued) if dialect.counted_at else None
    if counted is not None and counted.get("input_tokens") != len(pieces):
        return None
    # The parser drops space before reasoning, so what was generated there cannot be told.
    same_tokens = not reasoning and pieces[start:] == [part.text for part in said]
    limit = dialect.limit(body)
    if (limit := setup.token_limit if limit is None else limit) is not None:
        if limit <= len(said):
            return None
        continued = dialect.limited(continued, limit - len(said))
    if not start or len(pieces) >= (setup.context or float("inf")) - 1:
        return None
    return Continuation(call.with_body(continued), len(said), len(pieces) - start, same_tokens)
