"""Recursive grammars and schemas: ordinary ones, and those whose stacks double as a reply nests."""

from hostile_inputs import TEXT, chain, reference, rules

# These double as they are written, and do not once their common starts are joined.
FACTORABLE = {
    "sums": 'root ::= t "+" root | t "-" root | t\nt ::= "(" root ")" | [0-9]',
    "named sums": 'root ::= add | sub | t\nadd ::= t "+" root\nsub ::= t "-" root\n'
    't ::= "(" root ")" | [0-9]',
    "lists": 'root ::= "(" items ")" | "1"\nitems ::= root | root "," items # as json.org has it',
    "tuples": 'root ::= ("(" root ")" | "(" root ("," root){1,2} ")") | "1"',
}
DOUBLING_GRAMMARS = {
    "brackets": 'root ::= "(" root ")" | [(] root "]" | "1"',
    "keys": 'root ::= "{" ws "\\"key\\":" root "}" | "{\\"key\\":" root ",1}" | "1"\nws ::= " "*',
    "two rules": 'root ::= a "x" | b "y"\na ::= "[" root "]" | "1"\nb ::= "[" root "]" | "2"',
    "second member": 'root ::= "1" | "<" root "," (a "x" | b "y")\na ::= "(" root\nb ::= "(" root',
    "no recursion": rules(40, '"(key:" NEXT "a" | "(" "key:" NEXT "b"'),
    "optional start": 'root ::= "1" | ("(" root ")")? "(" root "]"',
}
ORDINARY_GRAMMARS = {
    "sums": 'root ::= t ([-+] t)*\nt ::= "(" ws root ws ")" ws | [0-9]+ ws\nws ::= " "*',
    "sums of sums": 'root ::= t ("+" root)*\nt ::= "(" root ")" | [0-9]+',
    "tags": 'root ::= "<a>" root* "</a>" | "<b>" root* "</b>" | [a-z]',
}


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


def union_of(*branches):
    """Return a schema whose one member is a branch or null. `NODE` leads back to that union."""
    definitions = {f"d{number}": branch for number, branch in enumerate(branches, 1)}
    union = {"anyOf": [*map(reference, range(1, len(branches) + 1)), {"type": "null"}]}
    return record(a=NODE) | {"$defs": {"d0": union, **definitions}}


def list_of(items, **more):
    return {"type": "array", "items": items, **more}


NODE = reference(0)
ADD = {"const": "add"}
MUL = {"const": "mul"}
_EITHER = {"oneOf": [reference(1), reference(2), {"type": "integer"}]}
DOUBLING_SCHEMAS = {
    "arrays": union_of(list_of(NODE), list_of(NODE, minItems=1)),
    "tag last": union_of(record(a=NODE, op=ADD), record(a=NODE, op=MUL)),
    "no tag": union_of(record(name=TEXT, a=NODE), record(name=TEXT, a=NODE, b=TEXT)),
    "lists of nodes": union_of(record(a=list_of(NODE)), record(a=list_of(NODE), b=TEXT)),
    "no recursion": chain(
        24,
        lambda inner: {"anyOf": [record(name=TEXT, a=inner), record(name=TEXT, a=inner, b=TEXT)]},
    ),
    # pydantic repeats the union at each use, and does not require a tag that has a default.
    "optional tag": record(a=_EITHER)
    | {
        "$defs": {
            "d1": record(["a", "b"], op=ADD, a=_EITHER, b=_EITHER),
            "d2": record(["a", "b"], op=MUL, a=_EITHER, b=_EITHER),
        }
    },
}
ORDINARY_SCHEMAS = {
    "tree": union_of(record(name=TEXT, children=list_of(NODE))),
    "tag first": union_of(record(op=ADD, a=NODE, b=NODE), record(op=MUL, a=NODE, b=NODE)),
    "tag second": union_of(record(id=TEXT, op=ADD, a=NODE), record(id=TEXT, op=MUL, a=NODE)),
    "filters": union_of(record(all=list_of(NODE)), record(any=list_of(NODE)), record(no=NODE)),
    "any JSON": union_of(TEXT, list_of(NODE), {"type": "object", "additionalProperties": NODE}),
}
