"""Drafts from the prompt change no answer, on the real servers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import draft_probes
import pytest
from tiers import full, slow, tiered

from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.copier import FILE, REQUEST_TO_COPY, copier, padded
from fixserve_compat.agents.helper import CHAT
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.mlx_lm.architectures import VARIABLES, recipes
from fixserve_compat.workloads.requests import ONLY_WORDS, continued, require, same_answer, words

PROMPT = words(100)
LAYOUTS = [
    full("falcon_h1", "(Arrays, KV)"),
    slow("olmo_hybrid", "Arrays + KV"),
    slow("mamba", "Arrays"),
    slow("recurrent_gemma", "Arrays + RotatingKV"),
    slow("gear", "Arrays + KV + RotatingKV"),
    slow("baichuan_m1", "(Arrays, KV) + (Arrays, RotatingKV)"),
    slow("longcat_flash_ngram", "(KV, KV) + Arrays"),
    slow("minimax_m3_vl", "(KV)"),
    slow("minimax_m3_vl", "(KV) + (KV, KV)"),
    slow("deepseek_v32", "(KV, KV)"),
    slow("llama4", "ChunkedKV + KV"),
    slow("deepseek_v41", "Layer"),
]


def status_of(server):
    status = server.get("/fixserve/status").events[0]
    fixes = [fix for each in status["servers"] for fix in each["fixes"]]
    return next(fix for fix in fixes if fix["id"].endswith(".prompt-drafts"))


def replies_with_drafts(server):
    return status_of(server)["events"].get("repaired", 0)


def assert_same(reply, cold):
    check = same_answer("", reply, cold)
    assert check.holds, check.observed


def with_errors(cold):
    return (draft_probes.draft_with_errors, cold.usage["prompt_tokens"], cold.tokens)


@pytest.mark.parametrize("kind", tiered(["dense", "sliding", "hybrid"], full=["dense", "sliding"]))
def test_mlx_lm_gives_the_cold_answer_and_stores_the_right_cache(labs, kind):
    body = {"max_tokens": 42, "repetition_penalty": 1.3, **ONLY_WORDS}
    with mlx_lm.serve(labs("mlx-lm", bare=True), kind=kind) as bare:
        cold = require(bare.complete(PROMPT, **body))
    longer = f"{continued(PROMPT, cold)} fig"
    cold_next = mlx_lm.reply_when_cold(labs("mlx-lm", bare=True), kind, longer)
    for fields in mlx_lm.PATHS.values():
        with mlx_lm.serve(labs("mlx-lm"), kind=kind, prepare=with_errors(cold)) as server:
            assert_same(server.complete(PROMPT, **body, **fields), cold)
            next_turn = server.complete(longer, max_tokens=4, **ONLY_WORDS, **fields)
            assert_same(next_turn, cold_next)
            assert (next_turn.cached_tokens, replies_with_drafts(server)) == (142, 1)


@pytest.mark.parametrize(("name", "layout"), LAYOUTS)
def test_each_layout_of_caches_gives_the_cold_answer(labs, name, layout):
    bare = labs("mlx-lm", bare=True)
    model = next(model for model in recipes(bare)[name](bare) if model.layout == layout)
    body = {"prompt": words(20), "max_tokens": 40, "logprobs": True}
    with bare.serve("--model", model.path, variables=VARIABLES) as server:
        cold = require(server.complete(**body))
    options = {"variables": VARIABLES, "prepare": with_errors(cold)}
    with labs("mlx-lm").serve("--model", model.path, **options) as server:
        for fields in mlx_lm.PATHS.values():
            assert_same(server.complete(**body, **fields), cold)
        server.complete("a", max_tokens=1)
        assert replies_with_drafts(server) == 2


@pytest.mark.full
def test_a_request_may_join_a_reply_that_is_drafted(labs):
    body = {"prompt": PROMPT, "max_tokens": 300, "stream": True, **ONLY_WORDS}
    with mlx_lm.serve(labs("mlx-lm", bare=True), kind="hybrid") as bare:
        cold = require(bare.post("/v1/completions", body | {"stream": False}))
    with mlx_lm.serve(labs("mlx-lm"), kind="hybrid", prepare=with_errors(cold)) as server:
        has_begun = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            streamed = pool.submit(server.post, "/v1/completions", body, has_begun.set)
            has_begun.wait(server.timeout)
            require(server.complete(words(9, 1), max_tokens=5))
        assert streamed.result().text == cold.text
        assert replies_with_drafts(server) > 0


@pytest.mark.parametrize("release", ["0.3.16", full("0.3.38")])
def test_llama_cpp_keeps_its_answers_logprobs_and_cache(labs, release):
    # With four words to choose from, drafts are many, and often wrong.
    bias = dict(list(ONLY_WORDS["logit_bias"].items())[:4])
    body = {"max_tokens": 80, "temperature": 0, "logit_bias": bias, "logprobs": 1}
    body |= {"frequency_penalty": 0.2}
    forced = {"prepare": (draft_probes.draft_after_any_match,)}

    def turns(server):
        first = require(server.complete(PROMPT, **body))
        second = require(server.complete(f"{PROMPT}{first.text} fig", **body))
        return [
            (each.text, each.choices[0]["logprobs"]["token_logprobs"]) for each in (first, second)
        ]

    lab = labs("llama-cpp", release)
    with llama_cpp.serve(
        lab, "--logits_all", True, variables=lab.without("prompt-drafts")
    ) as plain:
        expected = turns(plain)
    with llama_cpp.serve(lab, "--logits_all", True, **forced) as server:
        assert turns(server) == [(text, pytest.approx(each, abs=1e-3)) for text, each in expected]
        assert replies_with_drafts(server) == 2


@pytest.mark.parametrize("server", ["mlx-lm", "llama-cpp"])
def test_a_reply_that_is_sampled_from_a_seed_has_no_drafts(labs, server):
    forced = (draft_probes.draft_after_any_match,)
    lab = labs(server, "0.3.16" if server == "llama-cpp" else None)
    with asking(lab, model=copier(), gateway=False, prepare=forced) as ask:
        for seed, count in (({"seed": 1}, 0), ({}, 1)):
            assert ask(CHAT, REQUEST_TO_COPY, max_tokens=999, temperature=0.7, **seed).text == FILE
            ask(CHAT, "Hi", max_tokens=1)
            assert replies_with_drafts(ask.server) == count


def accepted_in(said):
    return said.last["timings"].get("draft_n_accepted", 0)


@pytest.mark.full
def test_llama_server_keeps_logprobs_and_restarts_for_those_that_a_draft_lacks(labs):
    lab = labs("llama-server")
    with asking(lab, model=padded(copier(), lab.directory)) as ask:
        said = ask(CHAT, REQUEST_TO_COPY, logprobs=True)
        assert accepted_in(said) > 60
        assert "".join(entry["token"] for entry in said.reply.logprobs).endswith(FILE)
        said = ask(CHAT, REQUEST_TO_COPY, logprobs=True, post_sampling_probs=True)
        assert (said.text, accepted_in(said)) == (FILE, 0)
        assert all(entry["top_probs"] for entry in said.reply.logprobs)
        assert "post_sampling_probs" in status_of(ask.server)["note"]


@pytest.mark.full
def test_on_llama_server_a_users_own_drafts_come_first_and_a_hybrid_gets_none(labs):
    lab = labs("llama-server")
    with asking(lab, "--spec-type", "none", model=padded(copier(), lab.directory)) as ask:
        assert accepted_in(ask(CHAT, REQUEST_TO_COPY)) == 0
    with asking(lab, model=padded(copier(is_hybrid=True), lab.directory)) as ask:
        assert accepted_in(ask(CHAT, REQUEST_TO_COPY)) == 0
        assert "recurrent" in status_of(ask.server)["note"]


@pytest.mark.slow
def test_llama_server_gives_up_drafts_that_lose_and_keeps_its_cache(labs):
    lab = labs("llama-server")
    # At this temperature the two words come by chance, so that nearly every draft is wrong.
    noise = {"logit_bias": [[token, 10**6] for token in (11977, 21285)], "temperature": 10**4}
    body = {"max_tokens": 1500, "ignore_eos": True, **noise}
    variables = {"FIXSERVE_DISK_CACHE_BYTES": str(10**9)}
    with asking(lab, model=padded(copier(), lab.directory), variables=variables) as ask:
        for _ in range(4):
            assert require(ask.server.complete(words(600), **body)).events[0]["timings"]["draft_n"]
        deadline = time.monotonic() + 60
        while not status_of(ask.server)["note"] and time.monotonic() < deadline:
            time.sleep(0.2)
        assert "cost more than they saved" in status_of(ask.server)["note"]
        timings = require(ask.server.complete(words(600), **body)).events[0]["timings"]
        assert ("draft_n" in timings, timings["cache_n"]) == (False, 599)
