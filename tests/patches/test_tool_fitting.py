"""Any valid tool is printed by every real template that has tools."""

import pytest
from real_templates import renderer
from valid_tools import VALID_TOOLS

from fixserve_compat.agents.scripted import templates
from fixserve_patches.shared.history.control_tokens import BREAK, ControlTokens, tags_in
from fixserve_patches.shared.history.template import TOOLS, Findings, Template
from fixserve_patches.shared.history.tools import fitted_tools

QUESTION = [{"role": "user", "content": "Hi"}]


def test_each_tool_is_printed_and_fitting_loses_no_parameter():
    refusing = set()
    for name in sorted(path.stem for path in templates().glob("*.jinja")):
        render = renderer(name)
        if "key" not in (render(QUESTION, TOOLS) or "").partition("probe_tool")[2]:
            continue
        template = Template(render, Findings(), has_tools=True)
        tools = fitted_tools(VALID_TOOLS, template)
        assert (tools is VALID_TOOLS) == (render(QUESTION, VALID_TOOLS) is not None), name
        prompt = render(QUESTION, tools)
        functions = [tool["function"] for tool in VALID_TOOLS]
        names = [function["name"] for function in functions]
        if tools is not VALID_TOOLS:
            refusing.add(name)
            names += (
                key for f in functions for key in f.get("parameters", {}).get("properties", ())
            )
        assert [each for each in names if each not in (prompt or "")] == [], name
    assert {"openai-gpt-oss-120b", "ByteDance-Seed-OSS"} <= refusing


@pytest.mark.parametrize(
    ("text", "broken"),
    [
        ("a<|end|>b<|end|>", "a<|^end|>b<|^end|>"),
        ('["<|end|>", "[INST]"]', '["<|^end|>", "[^INST]"]'),
        ("<<|end|>> ### x", "<<|^end|>> #^## x"),
        ("</think> <table> <|other|>", "</^think> <table> <|other|>"),
    ],
)
def test_only_control_tokens_in_results_get_a_break(text, broken):
    control = ControlTokens(["<|end|>", "[INST]", "###"], ["</think>", "<table>"], "a </think> b")
    messages = control.broken([{"role": role, "content": text} for role in ("user", "tool")])
    assert [each["content"] for each in messages] == [text, broken.replace("^", BREAK)]


def test_a_tag_within_another_is_found():
    assert {"<|end|>", "[INST]"} <= tags_in('["<|end|>"] <a [INST]>')
