"""Calls that each real template writes are read back exactly, whole or as a stream."""

import json
import random
from itertools import count

import pytest
from real_templates import markup_of
from round_trip import (
    CONTENTS,
    SCHEMAS,
    prompt_of,
    read,
    template_of,
    templates_with_tools,
    written,
)

from fixserve.protocol.collecting import STREAMED_FROM
from fixserve.protocol.events import ToolCall
from fixserve_patches.shared.history.template import CALL, CALLS
from fixserve_patches.shared.tool_calls import streaming

pytestmark = pytest.mark.server  # the templates come from an upstream's source
NAMES = templates_with_tools()
each_template = pytest.mark.parametrize("name", NAMES)
# These write a string with nothing escaped, though their models also use escapes.
INEXACT = {"LFM2.5-8B-A1B": ["an escape on one line"], "LFM2.5-VL": ["an escape on one line"]}
REMOVE = [("remove", {"path": "a"}), ("remove", {"path": "b"})]
EDITS = [{"old": "a 'b'", "new": "1\n", "all": True}, {"old": "x", "new": "y"}]
LONG = CONTENTS["a long file"]


def write(content, **more):
    return ("write", {"path": "a.py", "content": content, **more})


def said_of(name, reply, step=7, **options):
    return read(markup_of(name), prompt_of(name), SCHEMAS, reply, step=step, **options)


def is_read_back(name, calls):
    reply = written(name, calls)
    # As JSON, 1 and true differ.
    right = json.dumps(["", "", calls, "tool_calls"], sort_keys=True)
    return all(
        json.dumps([said.text, said.reasoning, said.calls, said.finish], sort_keys=True) == right
        for said in (said_of(name, reply), said_of(name, reply, len(reply)))
    )


def showing_calls(name):
    first, second = (written(name, [call]) for call in REMOVE)
    return {
        "a call": f"Call so:\n{first}\nThe end.",
        "only a call": first,
        "two calls in a long file": f"{LONG}{first}\n{second}\n{LONG}",
    }


def test_there_are_69_templates_with_tools():
    assert len(NAMES) == 69


@each_template
def test_a_file_of_any_awkward_kind_arrives_exactly(name):
    inexact = [
        kind
        for kind, content in (CONTENTS | showing_calls(name)).items()
        if not all(
            is_read_back(name, [call]) for call in (write(content), write(content, mode="w"))
        )
    ]
    assert inexact == INEXACT.get(name, [])


@each_template
def test_other_types_no_arguments_and_several_calls_arrive_exactly(name):
    assert is_read_back(name, [("get-time", {})])
    typed = {"edits": EDITS, "lines": [1, 2], "ratio": 0.5, "dry": False}
    assert is_read_back(name, [("edit", typed)])
    takes = template_of(name).takes
    if takes("user", CALLS, "tool") or not takes("user", CALL, "tool"):
        assert is_read_back(name, [REMOVE[0], write(LONG, mode="w"), write(LONG), REMOVE[1]])


@each_template
def test_a_long_call_is_streamed_and_closes_only_when_it_is_whole(name, monkeypatch):
    # By this clock a reading takes no time, beside a model that writes slowly.
    ticks = count()
    monkeypatch.setattr(streaming.time, "perf_counter", lambda: (next(ticks) + 2) // 2)
    reply = written(name, [write(LONG)])
    pieces = [piece for piece in said_of(name, reply).pieces if isinstance(piece, ToolCall)]
    assert len(pieces) > len(LONG) / 50
    assert max(len(piece.arguments) for piece in pieces) < 3 * STREAMED_FROM
    whole = "".join(piece.arguments for piece in pieces)
    last_line = reply.rindex("line 59")
    for end in random.Random(name).sample(range(last_line - 1000, last_line), 3):
        for is_cut in (True, False):
            said = said_of(name, reply[:end], 40, is_cut=is_cut)
            ((tool, arguments),) = said.calls
            assert (tool, said.finish, whole.startswith(arguments)) == ("write", "length", True)
            assert len(arguments) > len(whole) - 1400


@each_template
def test_nothing_runs_of_a_file_that_is_cut_after_the_calls_that_it_shows(name):
    reply = written(name, [write(showing_calls(name)["two calls in a long file"])])
    cut = reply[: reply.rindex("line 0")]
    for is_cut in (True, False):
        for step in (40, len(cut)):
            said = said_of(name, cut, step, is_cut=is_cut)
            assert [arguments for _, arguments in said.calls if isinstance(arguments, dict)] == []


@each_template
def test_a_file_with_only_the_closing_tags_of_a_call_is_not_cut_there(name):
    closing = written(name, [("write", {"content": "VALUE"})]).partition("VALUE")[2]
    content = f"It ends so:{closing}\nThe end."
    said = said_of(name, written(name, [write(content)]))
    assert said.calls in ([write(content)], [])
    # With a whole call after those tags, no reading is certain.
    said = said_of(name, written(name, [write(f"{content}\n{written(name, REMOVE[:1])}\nMore.")]))
    assert "remove" not in dict(said.calls)
    assert dict(said.calls).get("write", {"content": "More."})["content"].endswith("More.")


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "GLM-4.7-Flash", "ByteDance-Seed-OSS"])
def test_a_very_long_list_between_tags_is_streamed(name):
    call = ("edit", {"edits": [{"old": LONG, "new": LONG}] * 2})
    said = said_of(name, written(name, [call]), 50)
    assert said.calls == [call]
    assert sum(isinstance(piece, ToolCall) for piece in said.pieces) > 3
