import json

import openai
import pytest
from request_fields import AWKWARD, FIELDS
from support import FIXSERVE, LLAMA_CPP_RELEASES, run, started
from tiers import releases

from fixserve_compat.llama_cpp.cases.requests import interrupted_stream
from fixserve_compat.llama_cpp.serving import serve, tiny_gguf
from fixserve_compat.workloads.requests import words

HELLO = [{"role": "user", "content": "Hello"}]
OWN_FIELDS = [
    "grammar",
    "min_tokens",
    "mirostat_mode",
    "mirostat_tau",
    "logit_bias_type",
    "functions",
]

every_release = pytest.mark.parametrize("version", releases(LLAMA_CPP_RELEASES))


@pytest.mark.full
def test_the_launcher_serves_the_official_client_behind_its_api_key(testbed, tmp_path):
    python = testbed(None, "llama-cpp").environment.python
    flags = ("--model", tiny_gguf("hybrid"), "--host", "127.0.0.1", "--api_key", "k")
    command = (FIXSERVE, "--strict", "--python", python, "llama-cpp", *flags)
    with started(tmp_path, *command, ready="/docs") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", max_retries=0)
        schema = {"name": "s", "schema": {"type": "object", "properties": {"ok": {"const": 1}}}}
        schema["schema"]["required"] = ["ok"]
        request = {"model": "m", "messages": HELLO, "temperature": 0, "max_tokens": 40}
        request["response_format"] = {"type": "json_schema", "json_schema": schema}
        whole = client.chat.completions.create(**request).choices[0].message.content
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        assert json.loads(whole) == {"ok": 1}

        assert server.chat(HELLO, top_p=7).status == 401
        assert [server.get(f"/fixserve/{name}").status for name in ("status", "metrics")] == [
            401
        ] * 2
        assert "--api-key" in run(FIXSERVE, "status", server.url).stderr
        printed = run(FIXSERVE, "status", server.url, "--api-key", "k").stdout
    assert "llama-cpp.queue-requests" in printed
    assert "checkpoint bytes:" in printed


@pytest.mark.full
@every_release
def test_every_parameter_with_every_awkward_value_is_served_or_refused(testbed, version):
    base = {"prompt": "Hi", "messages": HELLO, "max_tokens": 1, "logit_bias": {"2": 100}}
    wrong = []
    with testbed(version, "llama-cpp").patched() as lab, serve(lab, kind="hybrid") as server:
        for field in FIELDS + OWN_FIELDS:
            is_text = field in ("prompt", "suffix", "echo", "logprobs")
            for value in AWKWARD:
                path = "/v1/completions" if is_text else "/v1/chat/completions"
                reply = server.post(path, base | {field: value})
                if not reply.ok and not (reply.status == 400 and reply.has_openai_error):
                    wrong.append((field, value, str(reply)))
    assert wrong == []


@every_release
@pytest.mark.parametrize("flags", [(), ("--embedding", "true")])
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_no_other_route_ends_the_process(testbed, version, kind, flags):
    routes = {
        "/v1/embeddings": "input",
        "/extras/tokenize": "input",
        "/extras/detokenize": "tokens",
    }
    with testbed(version, "llama-cpp").patched() as lab, serve(lab, *flags, kind=kind) as server:
        for path, field in routes.items():
            for value in [*AWKWARD, [""], ["a", "b c"], [-1], [2**40], words(3000)]:
                reply = server.post(path, {field: value})
                assert reply.status in (200, 400, 500), (path, value, str(reply))
        assert server.complete("Hi", max_tokens=2).status in ((200, 400) if flags else (200,))


@every_release
@pytest.mark.parametrize(
    "extra", [{"temperature": 0}, {"seed": 3}, {"seed": 3, "grammar": "root ::= [a-f]+"}]
)
def test_a_request_that_upstream_serves_gets_upstreams_reply(testbed, version, extra):
    bed, replies = testbed(version, "llama-cpp"), []
    for lab in (bed.unpatched(), bed.patched()):
        with lab, serve(lab) as server:
            replies.append(server.chat(HELLO, max_tokens=12, **extra))
    assert replies[0].ok
    assert replies[0].choices == replies[1].choices


@pytest.mark.full
@every_release
@pytest.mark.parametrize("kind", ["dense", "hybrid", "sliding"])
def test_penalties_and_scores_are_the_same_on_a_hit_of_any_cache(testbed, version, kind):
    body = {"max_tokens": 6, "temperature": 0, "repeat_penalty": 0.5, "echo": True, "logprobs": 0}
    flags = ("--cache", "true", "--logits_all", "true", "--n_ctx", 256)
    with testbed(version, "llama-cpp").patched() as lab, serve(lab, *flags, kind=kind) as server:
        cold = server.complete(words(20), **body)
        for between in (None, words(40, 3)):
            assert not between or server.complete(between, max_tokens=1).ok
            warm = server.complete(words(20), **body)
            assert warm.text == cold.text
            scores = [reply.choices[0]["logprobs"]["token_logprobs"][1:] for reply in (cold, warm)]
            assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.full
def test_interruptions_happen_when_the_user_asks_for_them(testbed):
    with testbed(None, "llama-cpp").patched() as lab:
        with serve(lab, "--interrupt_requests", "true") as server:
            first, second = interrupted_stream(server)
        assert second.ok
        assert first.text.count("apple") < 250


@pytest.mark.full
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_longer_than_the_context_gets_400(testbed, stream):
    with testbed(None, "llama-cpp").patched() as lab, serve(lab) as server:
        reply = server.complete(words(3000), stream=stream)
    assert (reply.status, reply.error["code"]) == (400, "context_length_exceeded")
