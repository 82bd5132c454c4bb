"""The parts of llama-server's fixes that need no server."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixserve import FixserveError
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.flags import Flags
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.llama_server.fixes.graceful_decode.kv_pool import Claim, Pool
from fixserve_patches.shared.grammar.schemas import Rewriter

WORDS = st.sampled_from(
    ["--port", "--host", "-m", "--api_prefix", "--", "80", "", "a,b", "-1", "٣"]
)


def test_flags_beat_variables_and_the_last_flag_wins():
    variables = {"LLAMA_ARG_CTX_SIZE": "1", "LLAMA_ARG_KV_UNIFIED": "true"}
    assert Flags([], variables).number("-c --ctx-size CTX_SIZE", 0) == 1
    flags = Flags(["-c", "2", "--ctx_size", "3", "-kvu", "-no-kvu"], variables)
    assert flags.number("-c --ctx-size CTX_SIZE", 0) == 3
    assert flags.switch("-kvu KV_UNIFIED", "-no-kvu") is False
    assert Flags([], variables).switch("-kvu KV_UNIFIED", "-no-kvu") is True


@settings(max_examples=300)
@given(st.lists(WORDS | st.text(max_size=3)))
def test_with_any_arguments_the_child_is_private(arguments):
    backend = LlamaServer(["server"], arguments, {"LLAMA_ARG_PORT": "81", "LLAMA_ARG_HOST": "::"})
    try:
        assert 0 <= backend.address().port < 2**16
    except FixserveError:
        return
    command, variables = backend.command(5)
    assert command[-4:] == ["--host", "127.0.0.1", "--port", "5"]
    assert not variables


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.integers(1, 400), st.integers(1, 900), st.booleans(), st.booleans()),
        max_size=8,
    )
)
def test_the_pool_never_overflows_and_everybody_finishes(requests):
    pool, steps = Pool(1000, 4), 0
    waiting = [
        (
            Claim(
                number,
                prompt,
                min(length, 999 - prompt) if short else 999 - prompt,
                streams,
                whole=short,
            ),
            min(length, 999 - prompt),
        )
        for number, (prompt, length, streams, short) in enumerate(requests)
    ]
    running = {}
    while waiting or running:
        steps += 1
        assert steps < 50_000
        for claim in running:
            claim.generated = running[claim][0] if claim.unseen and waiting else claim.generated
        while waiting and pool.admit(waiting[0][0]):
            claim, length = waiting.pop(0)
            running[claim] = [0, length]
        for claim in list(running):
            if claim not in running:
                continue
            running[claim][0] += 1
            assert sum(other.prompt + made for other, (made, _) in running.items()) <= pool.size
            stopped = pool.advance(claim) if claim.streams else None
            if running[claim][0] in (running[claim][1], claim.cap) and stopped is not claim:
                stopped = [stopped, claim]
            for other in filter(None, stopped if isinstance(stopped, list) else [stopped]):
                made, length = running.pop(other)
                pool.running.remove(other)
                if made < length:
                    other.floor, other.generated, other.cap = 2 * made + 1, 0, None
                    waiting = sorted([*waiting, (other, length)], key=lambda pair: pair[0].number)


@pytest.mark.parametrize(("low", "high"), [(0, 2000), (2001, 2001), (3, 2403), (2400, None)])
@pytest.mark.parametrize("keyword", ["length", "pattern"])
def test_a_rewritten_string_means_the_same(keyword, low, high):
    bounds = {"minLength": low} | ({"maxLength": high} if high else {})
    pattern = {"pattern": f"^(a|b){{{low},{high or ''}}}$"}
    rewriter = Rewriter(exact=True)
    schema = rewriter.rewrite({"type": "string", **(bounds if keyword == "length" else pattern)})
    assert not rewriter.relaxed
    assert max(map(int, re.findall(r"{[0-9]+,([0-9]+)}", schema["pattern"]))) <= 400
    for length in {n + d for n in (low, 400, 800, high or 4000) for d in (-1, 0, 1)} - {-1}:
        valid = jsonschema.Draft202012Validator(schema).is_valid("a" * length)
        assert valid == (low <= length <= (high or length)), length


def test_only_keywords_are_rewritten_and_the_original_stays_whole():
    data = {"maxLength": 5000}
    schema = {"properties": {"maxLength": {"const": data}, "b": {"anyOf": [{"maxItems": 5000}]}}}
    before, rewriter = json.dumps(schema), Rewriter(exact=True)
    properties = rewriter.rewrite(schema)["properties"]
    assert properties == {"maxLength": {"const": data}, "b": {"anyOf": [{"x-maxItems": 5000}]}}
    assert (rewriter.relaxed, json.dumps(schema)) == (True, before)


def test_counts_in_the_text_of_a_reply_are_left_alone():
    reply = {"content": '{"completion_tokens":1}', "usage": {"completion_tokens": 1}}
    changed = DIALECTS["/v1/completions"].shifted(reply, prompt=-4, generated=4)
    assert changed == reply | {"usage": {"completion_tokens": 5}}
