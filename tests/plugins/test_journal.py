"""The journal's bounds, and the causes that need no server to tell apart."""

import pytest

from fixserve import ApiError, Request
from fixserve.journal.comparing import Conversations
from fixserve.journal.entries import KEPT, KEPT_REFUSALS, Journal
from fixserve.journal.failures import failure_of

USER, LATER = {"role": "user", "content": "One"}, {"role": "user", "content": "Two"}
REPLY = {"role": "assistant", "content": "Yes"}
MARKED = {"role": "user", "content": [{"type": "text", "text": "One", "cache_control": {}}]}
CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"


def cause_of(route, *bodies):
    journal, conversations = Journal(), Conversations()
    for body in bodies:
        entry = journal.begin(route, "")
        journal.learn(entry.number, {"prompt": 500, "computed": 500})
        journal.end(entry, 200)
        conversations.compare(entry, Request(route, body), 100)
    return entry.miss and entry.miss.cause


@pytest.mark.parametrize(
    ("route", "before", "after", "cause"),
    [
        (
            CHAT,
            {"messages": [USER, REPLY | {"reasoning_content": "Hm"}, LATER]},
            {"messages": [USER, REPLY, LATER]},
            "the client dropped the reasoning of turn 1",
        ),
        (
            CHAT,
            {"messages": [USER], "tools": [{"a": 1, "b": 2}]},
            {"messages": [USER], "tools": [{"b": 2, "a": 1}]},
            "tool 1 came with its keys in another order",
        ),
        (
            CHAT,
            {"messages": [USER]},
            {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}},
            "the template's options changed",
        ),
        (
            CHAT,
            {"messages": [USER, REPLY, LATER]},
            {"messages": [USER]},
            "the history was cut short in turn 1",
        ),
        (CHAT, {"messages": [USER]}, {"messages": [LATER]}, "a new conversation"),
        (MESSAGES, {"messages": [MARKED]}, {"messages": [USER, REPLY]}, "the cause is not known"),
        (
            MESSAGES,
            {"system": "It is 10:00", "messages": [USER]},
            {"system": "It is 10:01", "messages": [USER]},
            "the system prompt changed at character 11",
        ),
        (
            "/v1/completions",
            {"prompt": "é" * 20 + "a"},
            {"prompt": "é" * 20 + "b"},
            "the prompt changed at character 21",
        ),
        (MESSAGES, {"messages": [USER]}, {"messages": 7}, None),
    ],
)
def test_causes(route, before, after, cause):
    assert cause_of(route, before, after) == cause


def test_refusals_are_counted_in_one_row_and_push_no_request_out():
    journal = Journal()
    failure = failure_of(ApiError("", status=401))
    journal.end(journal.begin(CHAT, "mine"), 200)
    for number in range(10 * KEPT):
        journal.add_refusal(f"/{number // 2}", 401, failure)
    rows = journal.shown()["recent"]
    assert (len(rows), rows[0]["times"], rows[-1]["model"]) == (KEPT_REFUSALS + 1, 2, "mine")


def test_a_failure_has_none_of_its_requests_text():
    secret = "my secret plan"
    for status in (400, 404, 500):
        assert "secret" not in str(
            failure_of(ApiError(secret, status=status, param=secret, code=secret))
        )
    assert "Its field top_p " in failure_of(ApiError(secret, status=400, param="top_p")).reason


def test_it_is_bounded_and_keeps_what_still_runs():
    journal = Journal()
    running = journal.begin(CHAT, "x" * 10**6)
    for _ in range(3 * KEPT):
        journal.end(journal.begin(CHAT, {"no": "name"}), 200)
    shown = journal.shown()
    assert (len(shown["recent"]), shown["recent"][0]["number"]) == (KEPT, 3 * KEPT + 1)
    assert [(r["number"], len(r["model"])) for r in shown["running"]] == [(running.number, 200)]
