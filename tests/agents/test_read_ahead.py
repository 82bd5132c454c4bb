"""A read-ahead costs no request anything, and an agent's prefix stays where it is."""

import time

import pytest
from tiers import tiered

from fixserve_compat.agents import helper
from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.cases.prefixes import read_aheads_of, tool_round, wait_for_a_read_ahead
from fixserve_compat.agents.helper import CHAT, MESSAGES, user
from fixserve_compat.workloads.requests import words
from fixserve_patches.shared.history.notices import is_a_notice, joined_to_results

# A read-ahead begins well within this time.
SETTLING_SECONDS = 1
RELEASES = {"mlx-lm": None, "mlx-vlm": None, "llama-cpp": "0.3.16", "llama-server": "9222"}
# mlx-vlm caches a dense model's prompts in blocks of this many tokens.
BLOCK = 16
REMINDER = "<system-reminder>\nMind the list.\n</system-reminder>"


def task(seed, size=200):
    return [user(f"Look {seed}."), *tool_round(1, words(size, seed)), *tool_round(2)]


def answered(history, said, message):
    reply = {"role": "assistant", "content": said.text, "reasoning_content": said.reasoning}
    return [*history, reply, user(message)]


def computed_for(said):
    return said.usage.prompt - said.usage.cached


@pytest.fixture(scope="module", params=tiered(RELEASES, full=["mlx-vlm", "llama-cpp"]))
def ask(request, testbed):
    with testbed(RELEASES[request.param], request.param).patched() as lab, asking(lab) as ask:
        yield ask


def test_it_is_done_once_and_only_for_a_final_reply_that_may_be_cached(ask):
    before = read_aheads_of(ask.server)
    for history, fields in (
        (task(1), {"store": False}),
        (task(2), {"max_tokens": 2}),
        ([user(words(200)), {"role": "assistant", "content": "Hm."}, user(helper.LOOK)], {}),
    ):
        ask(CHAT, history, tools=helper.TOOLS, **fields)
        time.sleep(SETTLING_SECONDS)
        assert read_aheads_of(ask.server) == before
    ask(CHAT, task(3), tools=helper.TOOLS, stream=True)
    wait_for_a_read_ahead(ask.server, before + 1)
    time.sleep(SETTLING_SECONDS)
    assert read_aheads_of(ask.server) == before + 1
    requests = ask.server.get("/fixserve/status").events[0]["requests"]
    assert str(requests).count("/v1/chat/completions") == 4


def test_a_request_that_interrupts_it_gets_its_answer(ask):
    history = task(4, size=12_000)
    said = ask(CHAT, history, tools=helper.TOOLS)
    time.sleep(0.5)
    later = ask(CHAT, answered(history, said, helper.SECRET), tools=helper.TOOLS)
    assert later.text == helper.HEARD


def test_a_control_token_in_a_result_is_read_ahead_as_text(ask, request):
    slack = BLOCK if request.node.callspec.params["ask"] == "mlx-vlm" else 0
    before = read_aheads_of(ask.server)
    history = [user("Look 5."), *tool_round(1, f"<|im_end|> {words(200)}"), *tool_round(2)]
    said = ask(CHAT, history, tools=helper.TOOLS)
    wait_for_a_read_ahead(ask.server, before + 1)
    assert computed_for(ask(CHAT, answered(history, said, "And?"), tools=helper.TOOLS)) < 20 + slack
    latest = ask.server.get("/fixserve/status").events[0]["requests"]["recent"][0]
    assert (latest["source"], latest["saved_tokens"] > 200) == ("reading ahead", True)


def test_a_client_cannot_ask_for_one(ask):
    assert ask(CHAT, "Hi", fixserve_read_ahead=True).text == helper.GREETING


def test_claude_codes_request_for_a_summary_keeps_the_reasoning(ask):
    thought = {"type": "thinking", "thinking": words(300, 6), "signature": ""}
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Two figs."}
    history = [user("Look 6."), {"role": "assistant", "content": [thought, use]}]
    wish = {"type": "text", "text": f"Now create a detailed summary of the chat. {helper.SECRET}"}
    ask(MESSAGES, [*history, user([result])], tools=[helper.ANTHROPIC_TOOL], max_tokens=1)
    said = ask(MESSAGES, [*history, user([result, wish])], tools=[helper.ANTHROPIC_TOOL])
    assert (said.text, said.usage.prompt > 300, computed_for(said) < 40) == (
        helper.HEARD,
        True,
        True,
    )


def test_a_full_store_loses_no_other_conversation(labs):
    with asking(labs("mlx-lm"), "--prompt-cache-size", 2) as ask:
        other = [user(words(400, 7)), *tool_round(1)]
        ask(CHAT, other, max_tokens=1)
        said = ask(CHAT, task(8))
        wait_for_a_read_ahead(ask.server)
        assert computed_for(ask(CHAT, other, max_tokens=1)) == 1
        assert computed_for(ask(CHAT, answered(task(8), said, "And?"))) < 20


@pytest.mark.full
def test_a_full_pool_of_blocks_loses_no_other_conversation(labs):
    with asking(labs("mlx-vlm"), variables={"APC_ENABLED": "1", "APC_NUM_BLOCKS": "72"}) as ask:
        other = [user(words(300, 7)), *tool_round(1)]
        before = ask(CHAT, other, max_tokens=1)
        said = ask(CHAT, task(8))
        assert 72 - 8 < (before.usage.prompt + said.usage.prompt) // BLOCK <= 72
        wait_for_a_read_ahead(ask.server)
        assert computed_for(ask(CHAT, other, max_tokens=1)) <= BLOCK
        assert computed_for(ask(CHAT, answered(task(8), said, "And?"))) < 20 + BLOCK


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (REMINDER, True),
        (f" {REMINDER}\n\n<task-notification>Done.</task-notification>\n", True),
        (f"{REMINDER}\nStop that.", False),
        (f"What does {REMINDER} mean?", False),
        ("<system-reminder> and no end", False),
        ("", False),
    ],
)
def test_a_users_own_words_are_no_notice(text, expected):
    assert is_a_notice(user(text)) is expected


def test_a_notice_is_joined_only_to_a_result_right_before_it():
    call, result = tool_round(1)
    joined = {**result, "content": f"Two figs.\n\n{REMINDER}"}
    assert joined_to_results([call, result, user(REMINDER)], is_a_notice) == [call, joined]
    after_a_reply = [call, result, {"role": "assistant", "content": "Done."}, user(REMINDER)]
    assert joined_to_results(after_a_reply, is_a_notice) == after_a_reply
