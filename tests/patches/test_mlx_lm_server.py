import json
import socket
import time

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from request_fields import AWKWARD, FIELDS
from support import FIXSERVE, MLX_LM_RELEASES, run
from tiers import releases

from fixserve_compat.mlx_lm.cases.recovery import CULPRIT, among_neighbours, arm
from fixserve_compat.mlx_lm.inside import faults
from fixserve_compat.mlx_lm.models import TINY_KINDS, smollm, tiny_model
from fixserve_compat.mlx_lm.serving import serve
from fixserve_compat.workloads.requests import ONLY_WORDS, continued, long_chat, same_answer, words

HELLO = [{"role": "user", "content": "Hello"}]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def events_of(server):
    (status,) = server.get("/fixserve/status").events[0]["servers"]
    return {fix["id"].removeprefix("mlx-lm."): fix["events"] for fix in status["fixes"]}


# Ten favourite tokens, and below them the stop string "[". A reply ends only when a penalty of
# 1.15 has pushed all ten under it.
FAVOURITES = {
    "logit_bias": {str(30000 + n): 400 for n in range(10)} | {"75": 375},
    "logprobs": True,
}


@pytest.mark.full
@pytest.mark.parametrize("kind", TINY_KINDS)
def test_the_reported_long_chat_completes_with_its_penalty(testbed, kind):
    with testbed().patched() as lab, serve(lab, kind=kind) as server:
        server.timeout = 600
        replies = list(long_chat(server, system_words=5500, turns=8, **FAVOURITES))
        events = events_of(server)
    assert [reply.ok for reply in replies] == [True] * 8
    assert replies[0].usage["prompt_tokens"] > 5500
    for reply in replies:
        assert reply.choices[0]["finish_reason"] == "stop"
        assert len(set(reply.tokens)) == len(reply.tokens)
    assert len(replies[0].tokens) == 11
    assert events["graceful-decode"] == {}


def test_unpatched_ignores_that_penalty(testbed):
    with testbed().unpatched() as lab, serve(lab) as server:
        (reply,) = long_chat(server, system_words=50, turns=1, max_tokens=40, **FAVOURITES)
    assert reply.choices[0]["finish_reason"] == "length"


@pytest.mark.slow
def test_smollm2_answers_the_official_client_and_a_short_form_of_that_chat(testbed):
    with testbed().patched() as lab, lab.serve("--model", smollm(lab)) as server:
        request = {"model": "default_model", "messages": HELLO, "max_tokens": 5}
        whole = client_of(server).chat.completions.create(**request).choices[0].message.content
        stream = client_of(server).chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == whole
        assert whole.startswith("Hello")
        replies = list(long_chat(server, system_words=20, turns=8, max_tokens=5))
        assert [reply.ok for reply in replies] == [True] * 8
        assert events_of(server)["request-checks"] == {"repaired": 8}


def test_the_official_client_understands_the_errors(testbed):
    with testbed().patched() as lab, serve(lab, prepare=(faults.inject, "exception")) as server:
        client = client_of(server)
        with pytest.raises(openai.BadRequestError, match="from 0 to 1") as refusal:
            client.chat.completions.create(model="default_model", messages=HELLO, top_p=3)
        assert refusal.value.param == "top_p"
        arm(lab)
        with pytest.raises(openai.APIError, match="injected failure"):
            list(
                client.chat.completions.create(
                    model="", messages=HELLO, stream=True, extra_body=CULPRIT
                )
            )


@pytest.mark.full
@pytest.mark.parametrize(
    "version",
    [*(pytest.param(v, marks=pytest.mark.slow) for v in MLX_LM_RELEASES[:-1]), MLX_LM_RELEASES[-1]],
)
def test_every_parameter_with_every_awkward_value_is_served_or_refused(testbed, version):
    base = {"prompt": "Hi", "messages": HELLO, "max_tokens": 1, "temperature": 0.7}
    base |= {"logit_bias": {"2": 100}, "repetition_penalty": 1.1, "xtc_probability": 0.1}
    wrong = []
    with testbed(version).patched() as lab, serve(lab) as server:
        for field in FIELDS:
            path = "/v1/completions" if field == "prompt" else "/v1/chat/completions"
            for value in AWKWARD:
                reply = server.post(path, base | {field: value})
                if not reply.ok and not (reply.status in (400, 404) and reply.has_openai_error):
                    wrong.append((field, value, str(reply)))
        assert wrong == []
        assert events_of(server)["graceful-decode"] == {}


@pytest.mark.parametrize("version", releases(MLX_LM_RELEASES))
@pytest.mark.parametrize("extra", [{}, {"seed": 3, "temperature": 0.9}, {"logprobs": True}])
def test_a_request_that_upstream_serves_gets_upstreams_reply(testbed, version, extra):
    replies = []
    for lab in (testbed(version).unpatched(), testbed(version).patched()):
        with lab, serve(lab) as server:
            replies.append(server.chat(HELLO, max_tokens=12, stop=["\n"], **extra))
    assert replies[0].ok
    for entry in replies[1].logprobs:  # the official clients need these too
        del entry["token"], entry["top_logprobs"]
    assert replies[0].choices == replies[1].choices


def test_a_hybrid_exact_hit_goes_back_to_the_nearest_earlier_state(testbed):
    with testbed().patched() as lab, serve(lab, kind="hybrid") as server:
        first = continued(words(9), server.complete(words(9), max_tokens=3, **ONLY_WORDS))
        longer = f"{first} fig"
        second = continued(longer, server.complete(longer, max_tokens=3, **ONLY_WORDS))
        assert server.complete(second, max_tokens=1).cached_tokens >= 12


def test_a_reply_with_a_draft_model_resumes_exactly(testbed):
    with testbed().patched() as lab:
        flags = ("--draft-model", tiny_model(lab, "draft"))
        with serve(lab, *flags, prepare=(faults.inject, "exception", True)) as server:
            reference = server.post("/v1/completions", CULPRIT | {"num_draft_tokens": 1})
            arm(lab)
            reply = server.post("/v1/completions", CULPRIT | {"num_draft_tokens": 1})
            assert events_of(server)["graceful-decode"] == {"retried": 1}
    assert same_answer("", reply, reference).holds


def test_a_request_that_never_fits_in_memory_fails_alone(testbed):
    with testbed().patched() as lab, serve(lab, prepare=(faults.inject, "memory")) as server:
        reply, neighbours = among_neighbours(lab, server)
    assert reply.error["code"] == "out_of_memory"
    assert [check.holds for check in neighbours] == [True, True]


def test_health_names_a_model_that_did_not_load_and_another_can_be_used(testbed):
    with (
        testbed().patched(without="mlx-lm.failed-start") as lab,
        lab.serve("--model", "missing", ready=None) as server,
    ):
        assert server.complete("Hi").has_openai_error
        health = server.get("/health")
        assert health.status == 503
        assert "did not load" in health.events[0]["reason"]
        assert server.complete("Hi", model=tiny_model(lab, "dense"), max_tokens=1).ok
        assert eventually(lambda: server.get("/health").status == 200)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize("version", releases(MLX_LM_RELEASES))
def test_an_endless_stream_stops_when_its_client_leaves(testbed, version):
    body = json.dumps({"prompt": "Hi", "max_tokens": 10**9, "stream": True} | ONLY_WORDS)
    head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
    with testbed(version).patched() as lab, serve(lab) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall((head + body).encode())
            assert b"200" in connection.recv(100)
        # A seeded request has to wait until the batch is empty.
        assert server.complete("Hi", max_tokens=1, seed=1).ok


def test_prompts_stay_out_of_the_log(testbed):
    with testbed().patched() as lab, serve(lab, prepare=(faults.inject, "exception")) as server:
        arm(lab)
        replies = [
            server.post("/v1/completions", b'{"prompt": "xyzzy'),
            server.complete("xyzzy", temperature="xyzzy"),
            server.complete("xyzzy zebra", repeat_penalty=2),
        ]
        assert [reply.status for reply in replies] == [400, 400, 500]
        assert "refused" in lab.log()
        assert "xyzzy" not in lab.log()


@pytest.mark.parametrize("version", releases(MLX_LM_RELEASES))
def test_status_and_metrics_count_what_happened(testbed, version):
    with testbed(version).patched() as lab, serve(lab) as server:
        for top_k in (-1, 5, -7):
            server.complete(words(30), max_tokens=1, top_k=top_k)
        families = text_string_to_metric_families(server.get("/fixserve/metrics").events[0])
        printed = run(FIXSERVE, "status", f"{server.url}/v1/").stdout
        status = json.loads(run(FIXSERVE, "status", f"127.0.0.1:{server.port}", "--json").stdout)
    samples = {tuple(s.labels.values()): s.value for family in families for s in family.samples}
    assert samples["mlx-lm.request-checks",] == 1
    assert samples["mlx-lm.request-checks", "repaired"] == 1
    assert samples["mlx-lm.request-checks", "refused"] == 1
    assert (samples["reused",], samples["computed",]) == (29, 31)
    assert status["prompt_tokens"] == {"reused": 29, "computed": 31}
    assert "1 repaired, 1 refused" in printed
    assert "29 reused, 31 computed" in printed


def test_status_of_a_server_without_fixserve_says_so(testbed):
    with testbed().unpatched() as lab, serve(lab) as server:
        assert "Start it under fixserve" in run(FIXSERVE, "status", server.url).stderr
    assert "Cannot reach" in run(FIXSERVE, "status", server.url).stderr
