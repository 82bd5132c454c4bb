"""The journal's bounds, and the causes that need no server to tell apart."""

import pytest

from fixserve import Request
from fixserve.journal.comparing import Conversations
from fixserve.journal.entries import KEPT, Journal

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
        (MESSAGES, {"messages": [MARKED]}, {"messages": [USER, REPLY]}, "evicted for memory"),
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


def test_it_is_bounded_and_keeps_what_still_runs():
    journal = Journal()
    running = journal.begin(CHAT, "x" * 10**6)
    for _ in range(3 * KEPT):
        journal.end(journal.begin(CHAT, {"no": "name"}), 200)
    shown = journal.shown()
    assert (len(shown["recent"]), shown["recent"][0]["number"]) == (KEPT, 3 * KEPT + 1)
    assert [(r["number"], len(r["model"])) for r in shown["running"]] == [(running.number, 200)]
