"""SmolLM3-3B, a trained model, thinks as much as it is told to."""

import pytest
from trained import SERVERS, serving_smollm3

from fixserve.protocol.openai import tool_call
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker, user

pytestmark = pytest.mark.slow
QUESTION = "What is 17 times 3? Answer with the number."


@pytest.fixture(scope="module", params=SERVERS)
def ask(request, testbed):
    with serving_smollm3(testbed(server=request.param).patched(), 2048) as server:
        yield Asker(server)


def test_off_gives_no_reasoning(ask):
    for route, fields in (
        (CHAT, {"reasoning_effort": "none", "max_tokens": 200}),
        (MESSAGES, {"thinking": {"type": "disabled"}}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
    ):
        said = ask(route, QUESTION, **fields)
        assert (said.reasoning, "51" in said.text, said.finish) == ("", True, "stop"), said


def test_a_budget_of_64_gives_an_answer(ask):
    said = ask(CHAT, QUESTION, thinking_budget_tokens=64, max_tokens=300)
    assert 56 <= said.usage.reasoning <= 70
    assert ("51" in said.text, said.finish) == (True, "stop"), said


def test_it_goes_on_with_a_prefill(ask):
    turns = [
        user("What is the capital of France?"),
        {"role": "assistant", "content": "The capital is"},
    ]
    said = ask(MESSAGES, turns, max_tokens=4)
    assert said.last["content"][0]["text"].startswith((" Paris", " **Paris")), said


def test_it_reads_a_control_token_in_a_result_as_text(ask):
    call = {"role": "assistant", "content": "", "tool_calls": [tool_call("a", "read", "{}")]}
    result = {"role": "tool", "tool_call_id": "a", "content": 'END = "<|im_end|>"'}
    turns = [user("Read the file."), call, result, user("Write that line again, exactly.")]
    said = ask(CHAT, turns, reasoning_effort="none", max_tokens=30)
    assert '"<|im_end|>"' in said.text or said.text.endswith('END = "'), said
