"""Turns the tools of OpenAI's Responses into plain functions, and their calls back."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from fixserve.errors import RequestError
from fixserve.protocol.fields import field, listed
from fixserve.protocol.paths import Body, as_text, at, without
from fixserve.protocol.sse import json_object
from fixserve.protocol.translation import LeftOut

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_START_OF_FREE_TEXT = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# The characters of a JSON string, up to its end or to an escape that is not whole yet.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?i:d[89ab][\da-f]{2}\\u[\da-f]{4}|(?!d[89ab])[\da-f]{4}))*'
)


def flat_name(item: Body) -> str:
    """Return the name that the model sees, for a tool, a call or a choice in a namespace."""
    namespace = item.get("namespace")
    return f"{namespace}__{item['name']}" if namespace else str(item["name"])


@dataclass(frozen=True)
class _Origin:
    """The client's own tool, for which a plain function stands."""

    name: str
    namespace: str | None
    is_custom: bool


class Tools:
    """The tools of one request. `own_kinds` are those that the server has its own way with."""

    def __init__(self, left_out: LeftOut, own_kinds: Collection[str] = ()) -> None:
        self._left_out = left_out
        self._own_kinds = own_kinds
        self._origins: dict[str, _Origin] = {}
        self.plain: list[Body] = []

    def add(self, holder: Body, where: str = "") -> None:
        """Add the tools of the request, or of one of its items, to `plain`."""
        for place, tool in listed(holder, "tools", where):
            self.plain += self._plain(tool, place, None)

    def is_custom(self, item: Body) -> bool:
        """Return whether an output item calls a tool that takes free text."""
        origin = self._origins.get(str(item.get("name")))
        return item.get("type") == "function_call" and origin is not None and origin.is_custom

    def restored(self, item: Body) -> Body:
        """Return an output item as the client's own tool would have made it."""
        origin = self._origins.get(str(item.get("name")))
        if item.get("type") != "function_call" or origin is None:
            return item
        restored = {**item, "name": origin.name}
        if origin.namespace:
            restored["namespace"] = origin.namespace
        if not origin.is_custom:
            return restored
        text = free_text_in(restored.get("arguments") or "")
        return without(restored, "arguments") | {"type": "custom_tool_call", "input": text}

    def _plain(self, tool: Body, where: str, namespace: str | None) -> Iterator[Body]:
        kind = field(tool, "type", str, where=where)
        if kind == "namespace":
            name = field(tool, "name", str, where=where)
            for place, inner in listed(tool, "tools", where):
                yield from self._plain(inner, place, name)
        elif kind in ("function", "custom"):
            origin = _Origin(field(tool, "name", str, where=where), namespace, kind == "custom")
            name = flat_name(vars(origin))
            if self._origins.get(name, origin) != origin:
                raise RequestError(where, f"{where} has the name of another tool. Rename one.")
            if name not in self._origins:
                self._origins[name] = origin
                function = _as_function(tool) if origin.is_custom else tool
                yield {**function, "name": name}
        elif kind in self._own_kinds:
            yield tool
        else:
            self._left_out("a tool that only OpenAI can run or describe")


def _as_function(tool: Body) -> Body:
    """Return the function for a custom tool."""
    grammar = at(tool, ("format", "definition"))
    return {"type": "function", **function_for_free_text(tool.get("description"), grammar)}


def function_for_free_text(description: object, grammar: object) -> Body:
    """Return the description and the parameters of a function whose one argument is free text."""
    text = str(description or "")
    if grammar:
        text += f"\n\nThe input must follow this grammar:\n{grammar}"
    return {"description": text, "parameters": _FREE_TEXT}


def free_text_in(arguments: str) -> str:
    """Return the free text in the arguments of a call to such a function."""
    fields = json_object(arguments.encode(errors="backslashreplace"))
    return as_text(fields["input"]) if "input" in fields else arguments


class GrowingFreeText:
    """Takes the free text out of such a call's arguments as they are streamed."""

    def __init__(self) -> None:
        self.length = 0
        self._unread = ""
        self._has_begun = False

    def add(self, arguments: str) -> str:
        """Take the next piece of the arguments, and return what is new of the text."""
        self._unread += arguments
        if not self._has_begun:
            start = _START_OF_FREE_TEXT.match(self._unread)
            if start is None:
                return ""
            self._has_begun = True
            self._unread = self._unread[start.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole is not None
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        self.length += len(text)
        return text
