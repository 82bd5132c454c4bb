"""The reader agrees with llama.cpp's own tests of whole replies, apart from those listed here."""

import json

import pytest
from llama_cpp_cases import Source
from real_templates import markup_of, renderer
from round_trip import read

from fixserve_compat.agents.scripted import from_llama_cpp, templates

pytestmark = pytest.mark.server  # the cases come from an upstream's source
# Any server ends the reply at this token.
END_OF_TURN = "<|role_end|>"
# A part of each reply on which the two differ. docs/tool-calls.md says why.
DIFFERENT = [
    '```json\n{"amount"',
    '```json\n"42"',
    "<asr_text>",
    "[BEGIN FINAL RESPONSE]",
    "I will execute python",
    "<|channel><|channel>",
    "</tool_call>\nThe time has been checked.",
    "<ifm|arg_type>",
    "<label>]<]minimax[>[<text>",
]


def is_a_whole_reply(case):
    """Leave out prefills, parts of streams, and cases that turn the reading of reasoning off."""
    settings = case.settings
    if settings.get("is_partial") or "continue_final_message" in settings:
        return False
    if not (templates() / f"{case.template}.jinja").exists():  # the test has written its own
        return False
    thinking = markup_of(case.template).thinking
    keeps_thought = thinking and thinking[1] in case.expected.content
    form = settings.get("reasoning_format", "_NONE" if keeps_thought else "")
    return not form.endswith("_NONE")


def agrees(case, step):
    settings = case.settings
    schemas = {name: json.loads(schema) for name, _, schema, *_ in settings.get("tools", [])}
    variables = {name: json.loads(text) for name, text in settings.get("chat_template_kwargs", [])}
    render = renderer(case.template, enable_thinking=settings.get("enable_thinking", True))
    prompt = render([{"role": "user", "content": "Hi"}], **variables) or ""
    reply = case.reply.removesuffix(END_OF_TURN)
    said = read(markup_of(case.template), prompt, schemas, reply, step=step)
    expected = case.expected
    return (said.text, said.reasoning, said.calls) == (
        expected.content.strip(),
        expected.reasoning.strip(),
        [(name, json.loads(arguments)) for name, arguments in expected.calls],
    )


@pytest.mark.parametrize("step", [3, 10_000])
def test_at_least_97_in_100_agree(step):
    source = Source((from_llama_cpp("llama-cpp-tests", "tests") / "test-chat.cpp").read_text())
    cases = [case for case in source.cases if is_a_whole_reply(case)]
    differing = [case for case in cases if not agrees(case, step)]
    print(f"{len(cases) - len(differing)} of {len(cases)} agree; {source.unread} were not read")
    assert [case for case in differing if not any(part in case.reply for part in DIFFERENT)] == []
    assert len(cases) > 450
    assert len(differing) <= 0.03 * len(cases)
