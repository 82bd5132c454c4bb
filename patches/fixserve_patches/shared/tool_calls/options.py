"""Reads what a request in any API asks of its reply's calls and form."""

from dataclasses import dataclass, field
from typing import Any

from fixserve.protocol.paths import Body, at, objects_in

# The schema of each tool's parameters, by its name.
Schemas = dict[str, Any]
_FORCING = ("required", "any", "function", "tool")


@dataclass(frozen=True)
class ToolOptions:
    """The tools of a request, as schemas by name, and the rules for calling them.

    One that is `named` has to be called, and no other.
    With `tool_choice: "none"` there are no tools, and the request `forbids` calls.
    """

    tools: Schemas = field(default_factory=dict)
    strict: frozenset[str] = frozenset()
    forbids: bool = False
    requires: bool = False
    named: str | None = None
    single: bool = False

    @property
    def as_chat_tools(self) -> list[Body]:
        functions = ({"name": name, "parameters": each} for name, each in self.tools.items())
        return [{"type": "function", "function": function} for function in functions]


def function_in(tool: Body) -> Body:
    """Return a tool's name and schema. Only chat completions wrap them in a `function`."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def tool_options_of(body: Body) -> ToolOptions:
    """Return what a request asks of its reply's calls. A server's own routes have any API."""
    choice = body.get("tool_choice")
    given = choice if isinstance(choice, dict) else {"type": choice}
    if not (listed := objects_in(body.get("tools"))) or given.get("type") == "none":
        return ToolOptions(forbids=bool(listed))
    functions = {str(f.get("name", f.get("type"))): f for f in map(function_in, listed)}
    schemas = {name: f.get("parameters", f.get("input_schema")) for name, f in functions.items()}
    named = function_in(given).get("name")
    is_single = body.get("parallel_tool_calls") is False or given.get("disable_parallel_tool_use")
    return ToolOptions(
        tools={name: each if isinstance(each, dict) else {} for name, each in schemas.items()},
        strict=frozenset(name for name, f in functions.items() if f.get("strict") is True),
        requires=given.get("type") in _FORCING,
        named=named if isinstance(named, str) else None,
        single=bool(is_single),
    )


def reply_schema_of(body: Body) -> Any:
    """Return the schema for a chat completion's reply, or None if any text will do."""
    wanted = body.get("response_format")
    if at(wanted, ("type",)) not in ("json_object", "json_schema"):
        return None
    schemas = (at(wanted, path) for path in (("json_schema", "schema"), ("schema",)))
    return next((schema for schema in schemas if schema is not None), {"type": "object"})
