"""Seeded schemas, small enough for a random model to finish most replies."""

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"const": "caf\u00e9"},
    {"enum": ["a", 'b"', 3, None]},
    {"type": "integer", "minimum": -5, "maximum": 40},
    {"type": "integer", "exclusiveMinimum": 0, "maximum": 90, "multipleOf": 3},
    {"type": "number", "enum": [0.5, 2]},
    {"type": "string", "minLength": 1, "maxLength": 4},
    {"type": "string", "pattern": "^[a-f]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"$ref": "#/$defs/Side"},
]


def _value(chance, depth):
    kind = chance.choice(["leaf", "leaf", "object", "array", "union"]) if depth else "leaf"
    if kind == "array":
        items = _value(chance, depth - 1)
        return {"type": "array", "items": items, "minItems": chance.randrange(2), "maxItems": 2}
    if kind == "union":
        return {"anyOf": [_value(chance, depth - 1) for _ in range(2)]}
    return _object(chance, depth - 1) if kind == "object" else chance.choice(LEAVES)


def _object(chance, depth):
    names = chance.sample(["a", "id", "two words", "\u00e9"], chance.randint(1, 2))
    properties = {name: _value(chance, depth) for name in names}
    required = [name for name in names if chance.random() < 0.8]
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def random_schema(chance):
    return _object(chance, 2) | {"$defs": {"Side": {"enum": ["left", "right"]}}}
