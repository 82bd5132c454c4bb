"""Works out how many tokens each of an agent's requests has waited for beyond its new text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from fixserve.protocol.paths import at, objects_in
from fixserve_compat.agents.recorder import Recorded

# These fields of the three APIs hold text, or more of a message.
_WITH_TEXT = ("content", "text", "thinking", "reasoning_content", "summary", "output")
_OF_A_CALL = ("tool_calls", "function", "name", "arguments")
# Claude Code's first line changes, and the model is not shown it.
_BILLING_LINE = "x-anthropic-billing-header"


@dataclass(frozen=True)
class _Conversation:
    """A request's system prompt and tools as its `opening`, and the text of each message."""

    opening: tuple[str, ...]
    messages: list[str]
    tokens: int

    def shared_with(self, other: "_Conversation") -> int:
        """Return how many messages two conversations begin with alike."""
        pairs = zip(self.messages, other.messages, strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def computed_for(request: Recorded) -> int:
    """Return how many tokens of its prompt a request has had to wait for."""
    usage = request.usage
    return (usage.prompt or 0) - (usage.cached or 0)


def excess_of_each(requests: Sequence[Recorded], count: Callable[[str], int]) -> list[int | None]:
    """Return what each request has computed beyond its new messages, the last reply among them.

    `count` gives the tokens of a text. A request with a new system prompt or list of tools, which
    a flattened history has too, gets None.
    """
    excesses: list[int | None] = []
    seen: list[_Conversation] = []
    for request in requests:
        own = _conversation_in(request)
        alike = [other for other in seen if other.opening == own.opening]
        seen.append(own)
        if not alike:
            excesses.append(None)
            continue
        before = max(reversed(alike), key=own.shared_with)
        known = own.shared_with(before)
        if not known:  # all its messages are new, as after a compaction
            opening = alike[0].tokens - count("\n".join(alike[0].messages))
            excesses.append(opening - (request.usage.cached or 0))
            continue
        new = [*own.messages[known:], *_tools_loaded_by(request, requests[: len(excesses)])]
        # A prompt's growth also has the template's own text around calls and results.
        added = max(count("\n".join(new)), own.tokens - before.tokens)
        excesses.append(computed_for(request) - added)
    return excesses


def _conversation_in(request: Recorded) -> _Conversation:
    body = request.body
    messages = objects_in(body.get("messages") or body.get("input"))
    system = body.get("system") or body.get("instructions")
    if system is None and messages[0].get("role") in ("system", "developer"):
        system = messages.pop(0)
    tools = [tool for tool in objects_in(body.get("tools")) if not tool.get("defer_loading")]
    names = [str(tool.get("name") or at(tool, ("function", "name"))) for tool in tools]
    opening = (*(text for text in _texts_in(system) if _BILLING_LINE not in text), *names)
    texts = ["\n".join(_texts_in(message)) for message in messages]
    return _Conversation(opening, texts, request.usage.prompt or 0)


def _tools_loaded_by(request: Recorded, earlier: Sequence[Recorded]) -> list[str]:
    """Return the definition of each deferred tool that no earlier request has had."""
    known = [tool.get("name") for each in earlier for tool in objects_in(each.body.get("tools"))]
    deferred = (tool for tool in objects_in(request.body.get("tools")) if tool.get("defer_loading"))
    return [str(tool) for tool in deferred if tool["name"] not in known]


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        for name in (*_WITH_TEXT, *_OF_A_CALL):
            yield from _texts_in(value.get(name))
        if "input" in value:
            yield str(value["input"])
