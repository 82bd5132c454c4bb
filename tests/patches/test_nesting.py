"""What doubles as a reply nests is rewritten or refused, and all else is left as it is."""

import json
import random

import hostile_inputs
import jsonschema
import pytest
from recursive_inputs import (
    ADD,
    DOUBLING_GRAMMARS,
    DOUBLING_SCHEMAS,
    FACTORABLE,
    MUL,
    NODE,
    ORDINARY_GRAMMARS,
    ORDINARY_SCHEMAS,
    record,
    union_of,
)

from fixserve_patches.shared.grammar import grammar_limits
from fixserve_patches.shared.grammar.bounds import GrammarError
from fixserve_patches.shared.grammar.loosening import within_limits
from fixserve_patches.shared.grammar.rules import Rules, Terminal
from fixserve_patches.shared.grammar.stacks import Stacks
from fixserve_patches.shared.grammar.unions import without_doubling


def made_safe(grammar):
    return grammar_limits.within_limits(grammar, takes_empty_loops=False)


def texts_of(grammar, length):
    """Returns the texts over a small alphabet that the grammar allows, up to a length."""
    stacks = Stacks(Rules(grammar))
    todo = [("", {stacks.push(start, 0) for start in stacks.starts_of("root")})]
    found = set()
    for text, state in todo:
        opened = [each for stack in state for each in stacks.open(stack)]
        if (None, 0) in opened:
            found.add(text)
        for letter in "()+-,1" if len(text) < length else "":
            rests = {r for top, r in opened if isinstance(top, Terminal) and top.reads(ord(letter))}
            todo += [(text + letter, rests)] * bool(rests)
    return found


@pytest.mark.parametrize("name", FACTORABLE)
def test_a_factored_grammar_allows_the_same_texts(name):
    rewritten = made_safe(FACTORABLE[name])
    assert rewritten != FACTORABLE[name]
    assert "((1))" in texts_of(rewritten, 7)
    assert texts_of(rewritten, 7) == texts_of(FACTORABLE[name], 7)


@pytest.mark.parametrize("name", DOUBLING_GRAMMARS)
def test_a_grammar_that_still_doubles_is_refused(name):
    with pytest.raises(GrammarError, match="double with each level"):
        made_safe(DOUBLING_GRAMMARS[name])


@pytest.mark.parametrize("name", ORDINARY_GRAMMARS)
def test_an_ordinary_grammar_is_unchanged(name):
    assert made_safe(ORDINARY_GRAMMARS[name]) == ORDINARY_GRAMMARS[name]


@pytest.mark.parametrize("name", ORDINARY_SCHEMAS)
def test_an_ordinary_schema_is_unchanged(name):
    assert within_limits(ORDINARY_SCHEMAS[name]) is ORDINARY_SCHEMAS[name]


@pytest.mark.parametrize("name", DOUBLING_SCHEMAS)
def test_a_doubling_union_is_merged_and_keeps_its_structure(name):
    merged = without_doubling(json.loads(json.dumps(DOUBLING_SCHEMAS[name])))
    assert "merged1" in merged["$defs"]
    assert without_doubling(merged) is merged
    assert not jsonschema.Draft202012Validator(merged).is_valid({"a": {"a": {"a": "text"}}})


def test_a_branch_that_overlaps_with_no_other_stays_exact():
    schema = union_of(record(a=NODE, op=ADD), record(a=NODE, op=MUL), record(no=NODE, why=ADD))
    validator = jsonschema.Draft202012Validator(without_doubling(schema))
    assert validator.is_valid({"a": {"no": {"a": None, "op": "mul"}, "why": "add"}})
    for wrong in ({"no": None}, {"no": None, "op": "add"}, {"a": None}):
        assert not validator.is_valid({"a": wrong})


def test_a_type_that_is_named_twice_is_one_branch():
    twice = union_of({"type": ["array", "null", "array"], "items": NODE})
    assert without_doubling(twice)["$defs"]["d1"]["type"] == ["null", "array"]


def test_a_reference_into_a_merged_union_still_leads_there():
    node, first = {"$ref": "#/properties/a"}, {"$ref": "#/properties/a/anyOf/0"}
    union = {"anyOf": [{"const": 2}, record(a=node, op=ADD), record(a=node, op=MUL), {"const": 1}]}
    schema = record(a=union, b={"$ref": "#/properties/a/anyOf/3"}, c=first)
    validator = jsonschema.Draft202012Validator(without_doubling(schema))
    assert validator.is_valid({"a": {"a": 1, "op": "mul"}, "b": 1, "c": 2})
    assert not validator.is_valid({"a": 1, "b": 2, "c": 2})


def test_a_random_schema_is_left_with_no_doubling_union():
    for seed in range(20):
        relaxed = within_limits(hostile_inputs.random_schema(random.Random(seed)))
        assert without_doubling(relaxed) is relaxed
