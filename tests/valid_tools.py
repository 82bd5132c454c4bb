"""Tools that are valid in a chat completion, and on which some real template fails."""

_SCHEMAS = {
    "nullable": {"type": ["string", "null"]},
    "numbered": {"type": "integer", "enum": [1, 2, 3]},
    "mixed": {"enum": ["a", 1, None]},
    "either": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "one_of": {"oneOf": [{"type": "integer"}, {"type": "array", "items": {"type": "string"}}]},
    "bare_list": {"type": "array"},
    "pair": {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]},
    "free_object": {"type": "object", "additionalProperties": True},
    "nested": {"type": "object", "properties": {"inner": {"type": ["integer", "null"]}}},
    "referring": {"$ref": "#/$defs/place"},
    "constant": {"const": 4},
    "with_default": {"type": "integer", "enum": [1, 2], "default": 1},
    "anything": {},
    "always": True,
}


def _tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


def _taking(name, schema):
    properties = {f"{name}_value": schema}
    parameters = {
        "type": "object",
        "properties": properties,
        "$defs": {"place": {"type": "string"}},
    }
    return _tool(name, description="A tool.", parameters=parameters)


VALID_TOOLS = [
    _tool("only_a_name"),
    _tool(
        "undescribed", parameters={"type": "object", "properties": {"where": {"type": "string"}}}
    ),
    _tool("no_properties", description="A tool.", parameters={"type": "object"}),
    _tool("empty_schema", description="A tool.", parameters={}),
    *(_taking(name, schema) for name, schema in _SCHEMAS.items()),
]
