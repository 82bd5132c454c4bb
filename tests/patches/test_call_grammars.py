"""A tool's grammar takes a call as the model has learnt to write it, and no other arguments."""

import llguidance
import pytest
from call_texts import WRITERS

from fixserve_compat.agents.helper import helper
from fixserve_patches.shared.constraints.guide import Guide
from fixserve_patches.shared.constraints.plan import OutputConstraints, Planner
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import ToolOptions

pytestmark = pytest.mark.server  # for the vocabulary of the scripted model
PROPERTIES = {
    "text": {"type": "string", "description": "Any."},
    "side": {"type": "string", "enum": ["left", "right"]},
    "count": {"anyOf": [{"$ref": "#/$defs/Count"}, {"type": "null"}]},
    "note": {"type": ["string", "null"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": [*PROPERTIES]}
SCHEMA |= {"additionalProperties": False, "$defs": {"Count": {"type": "integer", "maximum": 9}}}
GOOD = {"text": 'a "b"\n<c>', "side": "left", "count": 7, "note": None}
BAD = [GOOD | {"side": "up"}, GOOD | {"count": 10}, GOOD | {"more": 1}, {"text": "a"}]


@pytest.fixture(scope="module")
def vocabulary():
    return llguidance.LLTokenizer((helper() / "mlx/tokenizer.json").read_text(), eos_token=2)


def is_taken(vocabulary, family, arguments, *, requires):
    tool_options = ToolOptions(
        {"run": SCHEMA, "run_all": {}}, frozenset(["run"]), requires=requires
    )
    plan = Planner(
        "any.fix", vocabulary, Markup(family=family), OutputConstraints(tool_options)
    ).plan("")
    text = WRITERS[family]("run", arguments).removeprefix("<|start|>assistant")
    guide = Guide(vocabulary, plan)
    for token in vocabulary.tokenize_str(text.removesuffix("<|call|>"), parse_special=True):
        guide.accept(token)
    mask = guide.mask()
    return not guide._states[-1].is_over and (mask is None or bool(mask[0] & 1 << 2))


def test_the_tools_of_a_large_agent_compile_together(vocabulary):
    tools = {f"tool_{n}": SCHEMA | {"description": str(n)} for n in range(150)}
    for family in ("qwen", "json"):
        constraints = OutputConstraints(ToolOptions(tools, requires=True))
        plan = Planner("any.fix", vocabulary, Markup(family=family), constraints).plan("")
        assert any(Guide(vocabulary, plan).mask())


@pytest.mark.parametrize("requires", [False, True])
@pytest.mark.parametrize("family", WRITERS)
def test_it_takes_the_familys_own_spelling_and_only_what_fits(vocabulary, family, requires):
    taken = [is_taken(vocabulary, family, each, requires=requires) for each in (GOOD, *BAD)]
    assert taken == [True, False, False, False, False]
