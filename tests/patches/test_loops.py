"""Exact repetition is a loop only past its bounds, which wanted repetition stays within."""

import random
import re
import zlib

import pytest
from support import ROOT, run

from fixserve.protocol.events import Reasoning, Text, ToolCall
from fixserve_patches.shared.loops.repetition import (
    CHECK_EVERY,
    IN_A_CALL,
    IN_AN_ANSWER,
    IN_REASONING,
    is_a_loop,
)
from fixserve_patches.shared.loops.watch import LoopWatch
from fixserve_patches.shared.thinking.closing import ThoughtCloser
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import ToolOptions
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts

MARKUP = Markup(thinking=("<think>", "</think>"), family="xml")
OPTIONS = ToolOptions({"write": {}})
CALL = "<tool_call>\n<function=write>\n<parameter=text>\n"
END_OF_CALL = "\n</parameter>\n</function>\n</tool_call>\n"


def pieces_of(text):
    """Cut a text more finely than any real tokenizer does, which makes each run longer."""
    return re.findall(r" ?[a-zA-Z]{1,4}|.", text, re.S)


class Vocabulary:
    def __init__(self):
        self._texts = {}

    def encode(self, text):
        pieces = pieces_of(text)
        tokens = [zlib.crc32(piece.encode()) for piece in pieces]
        self._texts.update(zip(tokens, pieces, strict=True))
        return tokens

    def decode(self, tokens):
        return "".join(self._texts[token] for token in tokens)


def cut_at(text):
    """Return after how many tokens an answer is cut, or None."""
    vocabulary = Vocabulary()
    watch = LoopWatch("a.b", vocabulary.decode, lambda: ReplyParts("a.b", MARKUP, "", OPTIONS))
    tokens = enumerate(vocabulary.encode(text), start=1)
    return next((count for count, token in tokens if watch.ends_with(token)), None)


@pytest.mark.parametrize("period", [1, 2, 7, 100, 511, 512])
@pytest.mark.parametrize("bound", [IN_REASONING, IN_AN_ANSWER, IN_A_CALL])
def test_a_run_is_a_loop_from_its_bound_on(bound, period):
    stretch = random.Random(period).sample(range(1, 150_000), period)
    length = bound.run_for(period)
    run = (stretch * (length // period + 1))[:length]
    assert is_a_loop([0] * 50 + run, bound)
    assert not is_a_loop([0] * 50 + run[1:], bound)


def test_no_file_of_this_repository_is_cut_as_an_answer_or_as_an_argument():
    names = run("git", "-C", ROOT, "ls-files", "-z").stdout.split("\0")[:-1]
    texts = [(ROOT / name).read_bytes().decode(errors="replace") for name in names]
    assert len(texts) > 500
    # An argument's bound is the wider one, so only a file that is long enough is tried as both.
    for name, text in zip(names, texts, strict=True):
        assert cut_at(text) is None, name
        assert len(text) < IN_A_CALL.least or cut_at(CALL + text) is None, name


@pytest.mark.parametrize(
    "text",
    [
        "| 0 | 0 | 0 | none | pending |\n" * 500,
        "".join(f"| {row % 10} | item | 0.00 | 0.00 |\n" for row in range(500)),
        ".cell {\n  margin: 0;\n}\n" * 500,
        "[" + "0, " * 1300 + "0]",
        "I will not talk in class.\n" * 1000,
        CALL + "| 0 | 0 | 0 | none | pending |\n" * 5000,
    ],
    ids=["equal rows", "rows in a cycle", "css", "test data", "a count", "a long argument"],
)
def test_wanted_repetition_survives(text):
    assert cut_at(text) is None


@pytest.mark.parametrize(
    ("text", "bound"),
    [
        ("Well" + " la" * 5000, 4096),
        ("I will fix that now, and then check it again. " * 2000, 20480),
        (f"{CALL}x{END_OF_CALL}" * 500, 20480),
        (CALL + " la" * 33000, 32768),
    ],
    ids=["a word", "a sentence", "a whole call", "an argument"],
)
def test_a_loop_is_cut_within_its_bound(text, bound):
    assert bound / 2 < cut_at(text) <= bound + 2 * CHECK_EVERY


@pytest.mark.parametrize(
    ("prompt_end", "text", "part"),
    [
        ("<think>\n", "So", Reasoning),
        ("", "<think>So", Reasoning),
        ("<think>\n", "So</think>Yes", Text),
        ("", "Use `<think>` there", Text),
        ("<think>\n", f"So\n{CALL}la", ToolCall),
        ("", f"{CALL}x{END_OF_CALL}Done", Text),
    ],
)
def test_the_part_that_a_reply_is_in(prompt_end, text, part):
    assert ReplyParts("a.b", MARKUP, prompt_end, OPTIONS).at_end_of(text) is part


def _closer(vocabulary, budget):
    parts = ReplyParts("a.b", MARKUP, "<think>", OPTIONS)
    return ThoughtCloser(parts, vocabulary.encode(parts.closing), vocabulary.decode, budget, "a.b")


def test_a_call_that_begins_in_a_thought_is_never_altered():
    vocabulary = Vocabulary()
    tokens = vocabulary.encode(f"So\n{CALL}" + " la" * 2000)
    closer = _closer(vocabulary, budget=100)
    chosen = {closer.next_token(n, lambda n=n: tokens[:n]) for n in range(len(tokens))}
    assert chosen == {None}


def test_a_closing_is_taken_back_with_a_rejected_draft():
    vocabulary = Vocabulary()
    closer = _closer(vocabulary, budget=6)
    drafted = vocabulary.encode(" la" * 6)
    assert closer.next_token(6, lambda: drafted) == closer.closing_tokens[0]
    assert closer.next_token(7, list) == closer.closing_tokens[1]
    accepted = vocabulary.encode("</think> la")
    assert len(accepted) == 6
    assert closer.next_token(6, lambda: accepted) is None
    assert closer.next_token(7, lambda: [*accepted, accepted[-1]]) is None
