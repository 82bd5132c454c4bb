"""Gives the server each tool's schema in the strictest form that it can compile.

The model reads the schemas too, so one that the server takes as it is stays as it is.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cachetools import LRUCache

from fixserve.gateway import json_bodies
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.paths import Path, at, replaced
from fixserve_patches.llama_server.adapter import version
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.fixes.grammar_guard.native_limits import max_schema_depth
from fixserve_patches.shared.grammar.loosening import loosened, names_only, within_limits
from fixserve_patches.shared.grammar.schemas import Rewriter, Room

# The schemas of tools after relaxing, under their names.
Relaxed = dict[str, Any]
_REMEMBERED = 32
_LONGEST_REMEMBERED = 2**18
_MAX_ASKED = 256


@dataclass(frozen=True)
class _Form:
    """A schema as it is `sent`. If a keyword of it is relaxed, a call is `checked` by another."""

    sent: Any
    checked: Any = None


@dataclass
class _Tool:
    """A tool's schema, and the `forms` of it that are left to try, the strictest first."""

    name: str
    path: Path
    original: Any
    forms: list[_Form]


def _forms(schema: Any, build: str, room: Room) -> list[_Form]:
    """Return the forms of a schema that are worth trying on this build, the strictest first."""
    schema = within_limits(schema, max_schema_depth(build))
    rewriter = Rewriter(exact=False, room=room)
    rewritten = rewriter.rewrite(schema)
    checked = rewritten if rewriter.relaxed else None
    loose = loosened(rewritten)
    # One build drops the whole grammar in silence over what another only leaves unenforced.
    drops_grammars = version.is_numbered(build)
    forms = [] if drops_grammars or rewriter.found_danger else [_Form(schema, checked)]
    for form in (_Form(rewritten, checked), _Form(loose, loose), _Form(names_only(schema), loose)):
        if not forms or form.sent != forms[-1].sent:
            forms.append(form)
    return forms


class Tools:
    """The tools of one request. It is false if there are none."""

    def __init__(self, child: ChildClient, remembered: list[_Tool]) -> None:
        self._child = child
        self._remembered = remembered
        self._is_certain = True
        self._tools = [replace(tool) for tool in remembered]

    def __bool__(self) -> bool:
        return bool(self._tools)

    @property
    def relaxed(self) -> Relaxed:
        """Return the schemas that calls have to be checked by, under the names of their tools."""
        forms = ((tool.name, tool.forms[0]) for tool in self._tools)
        return {name: form.checked for name, form in forms if form.checked is not None}

    def put_into(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a body with the present forms. It is the same object if none differs."""
        for tool in self._tools:
            if tool.forms[0].sent != tool.original:
                body = replaced(body, tool.path, tool.forms[0].sent)
        return body

    async def relax_further(self, request: GatewayRequest) -> bool:
        """Relax the schemas that the server failed to compile. Return whether any could be."""
        relaxable = [tool for tool in self._tools if len(tool.forms) > 1]
        reader = Reader(self._child, request, blame=False)
        guilty = [tool for tool in relaxable[:_MAX_ASKED] if not await _converts(reader, tool)]
        if not reader.is_reliable:  # a good schema may have been blamed
            self._is_certain = False
        for tool in guilty or relaxable:
            tool.forms = tool.forms[1:]
        return bool(relaxable)

    def remember(self) -> None:
        """Have later requests start with these forms, which the server has taken."""
        if self._is_certain:
            self._remembered[:] = self._tools


async def _converts(reader: Reader, tool: _Tool) -> bool:
    """Return whether the server takes a tool's present form, if that is the only tool."""
    function = {"name": tool.name, "description": "", "parameters": tool.forms[0].sent}
    chat = {"messages": [{"role": "user", "content": "a"}]}
    tools = [{"type": "function", "function": function}]
    return bool(await reader.render({**chat, "tools": tools}))


class ToolSchemas:
    """Remembers the forms, since an agent sends the same tools on every turn."""

    def __init__(self, child: ChildClient) -> None:
        self._child = child
        self._known: LRUCache[bytes, list[_Tool]] = LRUCache(_REMEMBERED)

    async def of(self, request: GatewayRequest, dialect: Dialect) -> Tools:
        """Return a request's tools, each in the form that the server is known to take, if any."""
        places = ((name, path) for name, path in dialect.schemas(request.body) if name is not None)
        schemas = ((name, path, at(request.body, path)) for name, path in places)
        found = [(name, path, schema) for name, path, schema in schemas if schema is not None]
        if not found:
            return Tools(self._child, [])
        text = json_bodies.encode(found)
        key = hashlib.sha256(text).digest()
        tools = self._known.get(key)
        if tools is None:
            tools = await off_loop(True, _tools_of, found, self._child.backend.version)
            if len(text) <= _LONGEST_REMEMBERED:
                self._known[key] = tools
        return Tools(self._child, tools)


def _tools_of(found: list[tuple[str, Path, Any]], build: str) -> list[_Tool]:
    room = Room()
    return [_Tool(name, path, schema, _forms(schema, build, room)) for name, path, schema in found]
