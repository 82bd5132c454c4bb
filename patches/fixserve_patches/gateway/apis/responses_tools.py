"""Turns the tools of OpenAI's responses into plain functions, and their calls back."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from fixserve import RequestError
from fixserve.protocol.paths import Body, at
from fixserve_patches.gateway.apis.errors import field, listed
from fixserve_patches.shared.history.content import as_text, is_cut, without

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def flat_name(item: Body) -> str:
    """Of a call or a choice that may name a namespace."""
    return "__".join(filter(None, (str(item.get("namespace") or ""), str(item["name"]))))


@dataclass(frozen=True)
class _Origin:
    name: str
    namespace: str | None
    is_custom: bool


class Tools:
    """The tools of one request. `own_kinds` are those that the server has its own way with."""

    def __init__(self, left_out: Callable[[str], None], own_kinds: Collection[str]) -> None:
        self._left_out = left_out
        self._own_kinds = own_kinds
        self._origins: dict[str, _Origin] = {}
        self.plain: list[Body] = []

    def add(self, holder: Body, where: str = "") -> None:
        for place, tool in listed(holder, "tools", where):
            self.plain += self._plain(tool, place, None)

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
                yield {**(_as_function(tool) if origin.is_custom else tool), "name": name}
        elif kind in self._own_kinds:
            yield tool
        else:
            self._left_out("a tool that only OpenAI can run or describe")

    def is_custom(self, item: Body) -> bool:
        origin = self._origins.get(str(item.get("name")))
        return item.get("type") == "function_call" and origin is not None and origin.is_custom

    def restored(self, item: Body) -> Body:
        """An output item, as the client's own tool would have made it."""
        origin = self._origins.get(str(item.get("name")))
        if item.get("type") != "function_call" or origin is None:
            return item
        item = {**item, "name": origin.name}
        item |= {"namespace": origin.namespace} if origin.namespace else {}
        if not origin.is_custom:
            return item
        text = _free_text(item.get("arguments") or "")
        return without(item, "arguments") | {"type": "custom_tool_call", "input": text}


def _as_function(tool: Body) -> Body:
    """A custom tool takes free text, which becomes its one argument."""
    description = str(tool.get("description") or "")
    if grammar := at(tool, ("format", "definition")):
        description += f"\n\nThe input must follow this grammar:\n{grammar}"
    return {"type": "function", "description": description, "parameters": _FREE_TEXT}


def _free_text(arguments: str) -> str:
    fields = {} if is_cut(arguments) else json.loads(arguments)
    return as_text(fields["input"]) if "input" in fields else arguments
