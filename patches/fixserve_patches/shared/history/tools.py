"""Gives each of a request's tools the first form in which the template can print it.

Many templates fail on a valid schema, such as one without a description or with a list of types.
"""

import json
from collections.abc import Callable
from typing import Any

from fixserve.protocol.paths import Body, at
from fixserve_patches.shared.history.content import as_text
from fixserve_patches.shared.history.template import TOOLS, Template

_QUESTION: list[Body] = [{"role": "user", "content": "Hello"}]
_PLAIN_KEYS = {"type", "description", "title"}
_REMEMBERED_LISTS = 32


def fitted_tools(tools: Any, template: Template) -> Any:
    """Return the tools in a form that the template renders, or the same list if they have it."""
    if not (isinstance(tools, list) and tools and all(map(_is_a_function, tools))):
        return tools
    known = template.findings.tools
    key = hash(json.dumps(tools))
    if key not in known:
        fitting = _fitting(tools, lambda listed: template.render(_QUESTION, listed) is not None)
        if len(known) >= _REMEMBERED_LISTS:
            known.clear()
        known[key] = fitting
    return known.get(key) or tools


def listed_tools(tools: Any, shown: object) -> Any:
    """Return the tools without those that are `shown` in the history, or else the same list."""
    if not (shown and isinstance(shown, list) and isinstance(tools, list)):
        return tools
    return [tool for tool in tools if at(tool, ("function", "name")) not in shown]


def _is_a_function(tool: object) -> bool:
    return isinstance(at(tool, ("function", "name")), str)


def _fitting(tools: list[Body], renders: Callable[[list[Body]], bool]) -> list[Body] | None:
    """Return other tools, or None if these will do or no form would."""
    if renders(tools) or not renders(TOOLS):
        return None
    fitting = []
    for tool in tools:
        forms = ({**tool, "function": form(tool["function"])} for form in _FORMS)
        fitting.append(next((form for form in forms if renders([form])), tool))
    return fitting


def _object(value: object) -> Body:
    return value if isinstance(value, dict) else {}


def _as_given(function: Body) -> Body:
    return function


def _completed(function: Body, change: Callable[[Body], Body] = _as_given) -> Body:
    """Add the fields that templates count on, and `change` each parameter's schema."""
    schema = _object(function.get("parameters"))
    properties = {
        name: change({**_object(each), "description": _object(each).get("description") or ""})
        for name, each in _object(schema.get("properties")).items()
    }
    parameters = {"type": "object", "required": [], **schema, "properties": properties}
    return {**function, "description": function.get("description") or "", "parameters": parameters}


def _with_plain_parameters(function: Body) -> Body:
    return _completed(function, _plain)


def _plain(schema: Body) -> Body:
    """Return a schema with one simple type. All else that it says is told in its description."""
    if isinstance(schema.get("type"), str) and schema.keys() <= _PLAIN_KEYS:
        return schema
    rest = {name: value for name, value in schema.items() if name != "description"}
    return {"type": _main_type(schema), "description": _telling(schema["description"], rest)}


def _main_type(schema: Body) -> str:
    given = schema.get("type")
    types = given if isinstance(given, list) else [given]
    for name in ("anyOf", "oneOf"):
        if isinstance(schema.get(name), list):
            types = [*types, *(_object(each).get("type") for each in schema[name])]
    return next((each for each in types if isinstance(each, str) and each != "null"), "object")


def _without_parameters(function: Body) -> Body:
    description = _telling(function.get("description") or "", function.get("parameters"))
    return _completed({"name": function["name"], "description": description})


def _telling(description: object, schema: object) -> str:
    return f"{description} Schema: {as_text(schema)}".lstrip()


_FORMS: tuple[Callable[[Body], Body], ...] = (
    _as_given,
    _completed,
    _with_plain_parameters,
    _without_parameters,
)
