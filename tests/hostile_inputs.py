"""Schemas, patterns and grammars that are made to overflow a stack, or to take forever."""

import random
import sys

TEXT = {"type": "string"}


def reference(number):
    return {"$ref": f"#/$defs/d{number}"}


def holding(value, **more):
    return {"type": "object", "properties": {"a": value, **more}, "required": ["a"]}


def chain(length, link):
    """Return a schema in which each definition leads to the next one, as `link` wraps it."""
    definitions = {f"d{i}": link(reference(i + 1)) for i in range(length)}
    return holding(reference(0)) | {"$defs": definitions | {f"d{length}": TEXT}}


def anchored_chain(length, keyword="$anchor", prefix="#"):
    definitions = {
        f"d{i}": {keyword: f"a{i}", **holding({"$ref": f"{prefix}a{i + 1}"})} for i in range(length)
    }
    last = {"last": {keyword: f"a{length}", **TEXT}}
    return holding({"$ref": f"{prefix}a0"}) | {"$defs": definitions | last}


def ring(length):
    schema = chain(length, holding)
    schema["$defs"][f"d{length}"] = {"anyOf": [TEXT, reference(0)]}
    return schema


def nested(depth, link, inner=TEXT):
    for _ in range(depth):
        inner = link(inner)
    return inner


def matching(pattern):
    return holding({"type": "string", "pattern": pattern})


def twins(inner):
    return {"anyOf": [holding(inner, b=TEXT), holding(inner, c=TEXT)]}


def names(count):
    return [f"p{i}" for i in range(count)]


# These are past a limit of the docs.
TOO_MUCH = {
    "chain of objects": chain(1000, holding),
    "chain of references": chain(20_000, lambda inner: inner),
    "chain of arrays": chain(900, lambda inner: {"type": "array", "items": inner}),
    "chain of deep definitions": chain(90, lambda inner: nested(50, holding, inner)),
    "chain of anchors": anchored_chain(1500),
    "chain of ids": anchored_chain(1500, "$id", ""),
    "ring": ring(990),
    "doubling unions": chain(40, lambda inner: {"anyOf": [inner, inner]}),
    "doubling intersections": chain(40, lambda inner: {"allOf": [inner, inner]}),
    "doubling objects": chain(30, twins),
    "itself": holding(reference(0)) | {"$defs": {"d0": {"allOf": [reference(0)]}}},
    "required names": {"type": "object", "required": names(50_000)},
    "optional keys": {"type": "object", "properties": dict.fromkeys(names(4000), TEXT)},
    "key patterns": {"type": "object", "patternProperties": {f"^{n}x": {} for n in names(1000)}},
    "long name": {"type": "object", "properties": {"é" * 50_000: TEXT}},
    "wide union": holding({"anyOf": [TEXT] * 15_000}),
    "long list": holding({"enum": names(60_000)}),
}
# These are within the limits, or just at them.
AWKWARD = {
    "deepest chain of objects": chain(164, holding),
    "deepest chain of references": chain(490, lambda inner: inner),
    "deepest chain of unions": chain(245, lambda inner: {"anyOf": [inner, {"type": "null"}]}),
    "deepest nesting": nested(55, holding),
    "tree": holding(reference(0)) | {"$defs": {"d0": {"type": "array", "items": reference(0)}}},
    "longest name": {"type": "object", "properties": {"é" * 500: TEXT}},
    "nested groups": matching("^" + "(" * 30_000 + "a" + ")" * 30_000 + "$"),
    "nested loops": matching("^" + "(" * 25 + "a" + ")*" * 25 + "$"),
    "nested bounds": matching("^(((a{0,300}){0,300}){0,300}){0,300}$"),
    "optional letters": matching("^" + "a?" * 20_000 + "$"),
    "two dozen optional letters": matching("^" + ("a{0,1990}" * 24 + "b") * 10 + "$"),
    "huge bound": matching("^a{999999999}$"),
    "huge divisor": holding({"type": "integer", "multipleOf": 2**31}),
    "huge counts": holding({"type": "array", "minItems": 2**31, "maxItems": -1}),
    "many bounds": holding({"anyOf": [{"type": "string", "maxLength": 1990}] * 999}),
    "longest list": holding({"enum": names(19_000)}),
}


def rules(count, body, last='"a"'):
    lines = (f"r{i} ::= {body.replace('NEXT', f'r{i + 1}')}" for i in range(count))
    return "\n".join(["root ::= r0", *lines, f"r{count} ::= {last}"])


GRAMMARS = {
    "chain of rules": rules(55_000, "NEXT"),
    "over a mebibyte": rules(200_000, 'NEXT "a"'),
    "doubling starts": rules(60, 'NEXT "a" | NEXT "b"'),
    "doubling after a letter": rules(60, '"-" NEXT "a" | "-" NEXT "b"'),
    "doubling by recursion": 'root ::= "-" root "a" | "-" root "b" | "c"',
    "doubling behind a prefix": 'root ::= "'
    + "x" * 50
    + '" r\nr ::= " " r "a" | " " r | "b" r "c" | " " r "d"',
    "optional letters": "root ::= " + '"a"? ' * 3000,
    "hidden left recursion": 'root ::= e root "a" | "b"\ne ::= f\nf ::= ""',
    "nested bounds": 'root ::= ((("-"{0,1000}){0,1000}){0,1000}){0,1000}',
    "many bounds": "root ::= " + '"a"{0,1999} "b" ' * 60_000,
    "nested groups": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000,
}


def random_schema(chance: random.Random):
    """Return definitions that refer to each other at random, with keywords at their extremes."""
    count = chance.choice([1, 3, 10, 40, 150, 900])

    def number():
        return chance.choice([-1, 0, 1, 7, 1999, 2000, 10**5, 2**31, 2**63, 1e308, 0.1, True, "1"])

    def part(own, depth):
        if depth == 0:
            following = min(own + 1, count - 1)
            return reference(following if chance.random() < 0.9 else chance.randrange(count))
        inner = [part(own, depth - 1) for _ in range(chance.randint(1, 2))]
        limit = chance.choice(["Length", "Items", "Properties", "imum"])
        return chance.choice(
            [
                holding(inner[0], b=inner[-1]),
                {"type": "array", "items": inner[0], "minItems": number()},
                {"type": "array", "prefixItems": inner},
                {chance.choice(["anyOf", "oneOf", "allOf"]): inner},
                {chance.choice(["not", "if", "additionalProperties", "contains"]): inner[0]},
                {"patternProperties": {random_pattern(chance): inner[0]}},
                {"type": "string", "pattern": random_pattern(chance)},
                {"type": chance.choice(["string", "array", "integer", "number", "object"])}
                | {f"min{limit}": number(), f"max{limit}": number(), "multipleOf": number()},
            ]
        )

    definitions = {f"d{i}": part(i, chance.randint(1, 2)) for i in range(count)}
    last = chance.choice([TEXT, definitions[f"d{count - 1}"]])
    return holding(reference(0)) | {"$defs": definitions | {f"d{count - 1}": last}}


_REPETITIONS = ["", "", "*", "+", "?", "{2}", "{0,50}", "{1999}", "{0,1999}", "{0,99999}", "{7,}"]


def _expression(chance, items, joiner, depth=3):
    def item():
        if depth and chance.random() < 0.4:
            return f"({_expression(chance, items, joiner, depth - 1)})"
        return chance.choice(items)

    def sequence():
        parts = (item() + chance.choice(_REPETITIONS) for _ in range(chance.randint(1, 3)))
        return joiner.join(parts)

    return "|".join(sequence() for _ in range(chance.randint(1, 2)))


def random_pattern(chance: random.Random):
    return "^" + _expression(chance, ["a", "-", ".", "[a-z]", "[^a]", r"\d", r"\s", "()"], "") + "$"


def random_grammar(chance: random.Random):
    items = ['"a"', '"-"', '" "', '""', "[a-z]", "[^a]", ".", "x", "y", "root"]
    bodies = (_expression(chance, items, " ", chance.randint(0, 2)) for _ in range(3))
    return "\n".join(map("{} ::= {}".format, ("root", "x", "y"), bodies))


def hide_llguidance():
    """Make llguidance fail to import. This runs in a server's process."""
    sys.modules["llguidance"] = None
