"""The limits let through what users really send, and the pool of checks gives firm verdicts."""

import asyncio
import json
import random

import hostile_inputs
import psutil
import pytest
from hostile_inputs import AWKWARD, TEXT, holding, names, reference

from fixserve import ApiError
from fixserve_patches.shared.grammar import grammar_limits, patterns
from fixserve_patches.shared.grammar.bounds import GrammarError, expand_large_bounds
from fixserve_patches.shared.grammar.loosening import within_limits
from fixserve_patches.shared.grammar.schema_limits import check_limits
from fixserve_patches.shared.grammar.validation import Verdict, check_all


def syntax_tree(kinds):
    """Returns a schema as pydantic writes one, in which each kind of node can hold any other."""
    any_node = {"anyOf": [reference(kind) for kind in range(kinds)]}
    definitions = {
        f"d{kind}": holding(
            {"const": kind}, left=any_node, rest={"type": "array", "items": any_node}
        )
        for kind in range(kinds)
    }
    return holding(any_node) | {"$defs": definitions}


@pytest.mark.parametrize(
    "schema",
    [
        syntax_tree(80),
        {"properties": {name: reference(i) for i, name in enumerate(names(400))}}
        | {"$defs": {f"d{i}": holding(TEXT) for i in range(400)}},
        holding({"oneOf": [{"const": name, "title": name} for name in names(3000)]}),
        holding({"$ref": "#/$defs/nowhere"}),
        hostile_inputs.anchored_chain(20),
        *AWKWARD.values(),
    ],
    ids=range(5 + len(AWKWARD)),
)
def test_a_large_but_sound_schema_is_within_the_limits(schema):
    check_limits(json.loads(json.dumps(schema)))


@pytest.mark.parametrize("name", ["chain of arrays", "doubling objects", "long name", "long list"])
def test_the_model_can_still_read_a_relaxed_tool(name):
    relaxed = within_limits(hostile_inputs.TOO_MUCH[name])
    assert "$ref" not in json.dumps(relaxed).replace("x-$ref", "")
    assert len(json.dumps(relaxed)) >= len(json.dumps(hostile_inputs.TOO_MUCH[name]))


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(0|[1-9]\d*)\.(0|[1-9]\d*)(?:-([0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*))?$",
        r"^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.){1,8}[a-z]{2,63}$",
        r"^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
        r"^(a|b){0,100000}$",
    ],
)
def test_an_ordinary_pattern_is_enforced(pattern):
    assert patterns.is_safe(pattern)


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= ("-"{0,700}){3} "a"',
        'root ::= ("a"{0,1500} "b"{0,1500})?',
        'root ::= t "+" root | t "-" root | t\nt ::= "(" root ")" | [0-9]+',
        'root ::= line+\nline ::= (word " "*)+ "\\n"\nword ::= [a-z]+',
        "root ::= " + " | ".join(f'"{name}"' for name in names(5000)),
    ],
    ids=range(5),
)
def test_an_ordinary_grammar_is_within_the_limits(grammar):
    grammar_limits.within_limits(expand_large_bounds(grammar), takes_empty_loops=False)


def test_any_text_is_a_grammar_within_the_limits_or_is_refused():
    pieces = [*'()[]{}"\\|*+?.<>!^- \n#', "::=", "root", "x", "{2}", "{0,3}", r"\x4", "\nx ::= "]
    chance = random.Random(0)
    refused = 0
    for _ in range(3000):
        grammar = "root ::= " + "".join(chance.choices(pieces, k=chance.randint(0, 12)))
        try:
            grammar_limits.within_limits(grammar, takes_empty_loops=True)
        except GrammarError:
            refused += 1
    assert 0 < refused < 1500


def verdict(schema, value):
    return asyncio.run(check_all(schema, json.dumps(value)))


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ({"multipleOf": 0.1}, 0.3, Verdict()),
        ({"multipleOf": 0.1}, 0.35, Verdict("$ breaks multipleOf")),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, Verdict()),
        ({"minimum": 0, "exclusiveMinimum": True}, 0, Verdict("$ breaks exclusiveMinimum")),
        ({"type": "string", "nullable": True}, None, Verdict()),
        ({"pattern": r"(?P<word>a)\Z"}, "b", Verdict("$ breaks pattern")),
        ({"type": "STRING", "maxLength": 1}, "ab", Verdict("$ breaks maxLength", ("type",))),
        ({"$ref": "#/nowhere"}, 1, Verdict(None, ("$ref",))),
    ],
)
def test_a_keyword_means_what_its_writer_meant(schema, value, expected):
    assert verdict(schema, value) == expected


@pytest.mark.parametrize(
    ("schema", "value"), [({"pattern": "^(a|a)*$"}, "a" * 99 + "b"), ({"$ref": "#"}, 1)]
)
def test_a_check_that_cannot_end_fails_its_request_and_no_other(schema, value):
    with pytest.raises(ApiError, match="cannot be checked") as refusal:
        verdict(schema, value)
    assert refusal.value.status == 400
    assert verdict({"uniqueItems": True}, [1, 1]).problem == "$ breaks uniqueItems"


def test_a_worker_that_is_killed_from_outside_is_replaced():
    assert verdict(TEXT, "a") == Verdict()
    workers = [p for p in psutil.Process().children() if "check_worker" in " ".join(p.cmdline())]
    assert workers
    for worker in workers:
        worker.kill()
    assert verdict(TEXT, 1).problem == "$ breaks type"
