"""How many passes of the model a cold chat takes, and what an edit of it costs in return."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise

import edit_probes
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiers import slow, tiered

from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.mlx_lm.serving import PATHS, serve
from fixserve_compat.workloads import chats
from fixserve_patches.shared.checkpoints.plan import NEAR, choose_stops


def thirty_messages(size, **options):
    chat = chats.history(13, size=size, **options)
    assert len(chat) == 30
    return chat


def most_passes(tokens):
    return tokens // 256 + 3


@settings(max_examples=300)
@given(
    sizes=st.lists(st.integers(6, 90) | st.integers(6, 3000), min_size=8, max_size=60),
    shared=st.floats(0, 0.3),
)
def test_any_cold_chat_is_cut_into_long_pieces_that_cover_every_message(sizes, shared):
    boundaries = list(accumulate(sizes))
    length = boundaries[-1] + 5
    diverged_at = min(int(shared * length), boundaries[2])
    stops = choose_stops(length, 0, boundaries=boundaries, diverged_at=diverged_at)
    assert len(stops) + 1 <= most_passes(length)
    assert sum(end - begin < 256 for begin, end in pairwise([0, *stops])) <= 2
    for at in boundaries:
        assert at - max(stop for stop in (0, *stops) if stop <= at) < 256
    for at in (boundaries[0], boundaries[-1]):
        assert at - max(stop for stop in (0, *stops) if stop <= at) <= NEAR


def test_a_live_turn_is_exact_even_where_history_is_read_again():
    boundaries = range(50, 1001, 50)
    stops = choose_stops(1005, 50, existing=[50], boundaries=boundaries, diverged_at=905)
    assert stops == [350, 650, 900, 950, 1000]


def widths_of(lab, ask):
    """The reply, and the width of each pass over its prompt. The last pass reads the reply."""
    seen = len(lab.log())
    reply = ask()
    return reply, [int(width) for width in re.findall(r"read (\d+);", lab.log()[seen:])][:-1]


@pytest.mark.parametrize("path", tiered(PATHS, slow=["single"]))
def test_a_cold_chat_on_mlx_lm(testbed, path):
    options = {"max_tokens": 1, **PATHS[path]}
    prepare = (edit_probes.log_tokens_read,)
    with testbed().patched() as lab, serve(lab, kind="hybrid", prepare=prepare) as server:
        server.complete("Warm up", max_tokens=1)
        for size in (1, 9):
            chat = thirty_messages(size, system=20 + size)
            reply, widths = widths_of(lab, lambda chat=chat: server.chat(chat, **options))
            assert sum(widths) == chats.computed_tokens(reply) > 300
            assert len(widths) <= most_passes(sum(widths))
        for turns in (14, 15, 16):
            live = chats.history(turns, size=9, system=29)
            before, reply = reply, server.chat(live, **options)
            assert reply.cached_tokens >= before.usage["prompt_tokens"] - NEAR
        for turn, most in ((15, 32), (9, chats.COLD_EDIT_ALLOWANCE), (1, 32)):
            reply = server.chat(chats.edited(live, "user", turn), **options)
            assert chats.computed_tokens(reply) <= most


OPENS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def test_a_cold_chat_on_mlx_lm_whose_template_opens_the_reasoning(testbed):
    """The history lacks the prompt's last tokens, so they follow the last checkpoint in a pass."""
    flags = ("--chat-template", OPENS_REASONING)
    prepare = (edit_probes.log_tokens_read,)
    with testbed().patched() as lab, serve(lab, *flags, kind="hybrid", prepare=prepare) as server:
        server.complete("Warm up", max_tokens=1)
        for system, path in enumerate(PATHS, start=20):
            options = {"max_tokens": 1, **PATHS[path]}
            chat = thirty_messages(9, system=system)
            chat[0]["content"] = f"{path} {chat[0]['content']}"
            reply, widths = widths_of(lab, partial(server.chat, chat, **options))
            assert sum(widths) == chats.computed_tokens(reply) > 300
            assert len(widths) <= most_passes(sum(widths)), widths

            next_turn = [*chat, *chats.history(14, size=9)[len(chat) :]]
            cached = server.chat(next_turn, **options).cached_tokens
            assert cached >= reply.usage["prompt_tokens"] - NEAR
            edit = server.chat(chats.edited(chat, "user", 13), **options)
            assert chats.computed_tokens(edit) <= chats.COLD_EDIT_ALLOWANCE


@pytest.mark.slow
def test_prompts_in_one_batch_take_no_more_passes_than_one_after_the_other(testbed):
    cold = [thirty_messages(size, system=20 + size) for size in (2, 5, 7)]
    prepare = (edit_probes.log_tokens_read,)
    with (
        testbed().patched() as lab,
        serve(lab, kind="hybrid", prepare=prepare) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        server.complete("Warm up", max_tokens=1)
        replies, widths = widths_of(
            lab, lambda: list(pool.map(lambda chat: server.chat(chat, max_tokens=1), cold))
        )
    most = sum(most_passes(reply.usage["prompt_tokens"]) for reply in replies)
    assert 3 < len(widths) <= most + 2  # the others' replies are read too


@pytest.mark.parametrize("version", ["0.3.16", slow("0.3.38")])
def test_a_cold_chat_on_llama_cpp(testbed, version):
    cold = [thirty_messages(size, system=20 + size) for size in (1, 9, 30)]
    with testbed(version, "llama-cpp").patched() as lab:
        for widths in lab.call(edit_probes.llama_passes, tiny_gguf("hybrid"), cold):
            assert 3 < len(widths) <= most_passes(sum(widths))


@pytest.mark.parametrize("version", ["9222", slow("1!1.0.0")])
def test_a_cold_chat_on_llama_server(testbed, version):
    """The server reads the last four tokens of each part alone, which nothing can prevent."""
    with (
        testbed(version, "llama-server").patched() as lab,
        llama_server.serve(lab, "-v", kind="hybrid") as server,
    ):
        seen = len(lab.log())
        reply = server.chat(thirty_messages(25), max_tokens=1, **llama_server.GREEDY_WORDS)
        server.complete("Its log is written by now.", max_tokens=1)
        log = lab.log()[seen:]
    tokens = reply.usage["prompt_tokens"]
    places = {int(at) for at in re.findall(r"created context checkpoint.*n_tokens = (\d+)", log)}
    cuts = sorted({0, *(at for at in places if at > 20), tokens})
    pieces = [end - begin for begin, end in pairwise(cuts) if end - begin > 4]
    assert 3 < len(pieces) <= most_passes(tokens)
    passes = len(re.findall(r"decoding batch, n_tokens = [1-9]|n_batch \(effective\)", log))
    assert len(pieces) < passes <= 2 * len(pieces) + 2
