"""No client holds up another. `fixserve bench 'beside-*'` measures by how much."""

import asyncio
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from support import FIXSERVE, eventually, run, started

from fixserve.gateway import bodies
from fixserve_compat.bench import stalling
from fixserve_compat.bench.stalling import ENDLESS, begin
from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.llama_server.serving import GREEDY_WORDS, USUAL_FLAGS, serve
from fixserve_compat.workloads.requests import words
from fixserve_patches.llama_server.fixes.graceful_decode.kv_pool import Claim, Pool


def busy_slots(server):
    return sum(slot["is_processing"] for slot in server.get("/slots").events[0])


def one_token(server):
    return server.complete("Ho", max_tokens=1, **GREEDY_WORDS)


@pytest.fixture(scope="module")
def server(testbed):
    bed = testbed("9222", "llama-server")
    with bed.patched() as lab, serve(lab, "--metrics", context=32768) as live:
        yield live


@pytest.fixture(autouse=True)
def idle_afterwards(request):
    yield
    if "server" in request.fixturenames:
        eventually(lambda: not busy_slots(request.getfixturevalue("server")), pause=1.1)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("several", [{"n": 2}, {"prompt": ["Hi", "Ho"]}])
def test_several_choices_with_no_limit_run_beside_a_stream(server, several, stream):
    with begin(server, ENDLESS | {"stream": True}) as endless:
        endless.recv(1)
        body = {"prompt": "Hi", "stop": [" "], "stream": stream, **GREEDY_WORDS, **several}
        reply = server.post("/v1/completions", body)
        assert {choice["index"] for choice in reply.choices} == {0, 1}
        assert busy_slots(server) == 1


def test_an_unread_reply_holds_no_claim(labs):
    with serve(labs("llama-server", "9222"), context=1024) as small:
        body = {"prompt": words(870), "n_predict": 140, "n_probs": 1000}
        with begin(small, ENDLESS | body) as unread:
            length = int(re.search(rb"Content-Length: (\d+)", unread.recv(999))[1])
            assert length > 8e6
            assert small.complete(words(500, 1), max_tokens=1, **GREEDY_WORDS).ok


def test_a_small_request_passes_a_large_one_that_waits(server):
    with begin(server, ENDLESS | {"stream": True}) as endless:
        endless.recv(1)
        with begin(server, ENDLESS | {"prompt": [2335] * 32_000, "n_predict": 700}):
            for _ in range(5):
                assert one_token(server).ok
            assert busy_slots(server) == 1


def test_passing_ends_once_only_those_that_passed_are_in_the_way():
    pool = Pool(1000, 4)
    older, large, first, second = (
        Claim(number, prompt, 10, False, whole=True)
        for number, prompt in enumerate((500, 950, 100, 100))
    )
    assert list(pool.admit_in_turn([older, large, first])) == [
        (older, True),
        (large, False),
        (first, True),
    ]
    pool.running.remove(older)
    assert list(pool.admit_in_turn([large, second])) == [(large, False)]
    pool.running.remove(first)
    assert next(pool.admit_in_turn([large, second])) == (large, True)


def test_unstreamed_replies_that_fit_together_are_generated_once(labs):
    with serve(labs("llama-server", "9222"), "--metrics") as small, ThreadPoolExecutor() as pool:
        body = ENDLESS | {"n_predict": 1100}
        replies = list(pool.map(lambda _: small.post("/completion", body), range(3)))
        assert [reply.events[0]["tokens_predicted"] for reply in replies] == [1100] * 3
        assert "\nllamacpp:tokens_predicted_total 3300\n" in small.get("/metrics").events[0]


def test_half_sent_bodies_take_no_place(server):
    with stalling.NUISANCES["half-sent-bodies"](server):
        assert (one_token(server).ok, server.get("/fixserve/status").status) == (True, 200)


def test_2000_clients_may_wait(server):
    async def statuses():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def ask():
                body = {"prompt": "Hi", "n_predict": 1, "samplers": ["top_k"], **GREEDY_WORDS}
                async with session.post(f"{server.url}/completion", json=body) as reply:
                    return reply.status

            return await asyncio.gather(*(ask() for _ in range(2000)))

    assert set(asyncio.run(statuses())) == {200}


def test_the_first_requests_do_not_each_learn_the_model(testbed, tmp_path):
    binary = testbed("9222", "llama-server").environment.binary
    launch = ("--debug", "--binary", binary, "llama-server", "-m", tiny_gguf("dense"), *USUAL_FLAGS)
    with started(tmp_path, FIXSERVE, *launch) as new, ThreadPoolExecutor(16) as pool:
        assert all(reply.ok for reply in pool.map(one_token, [new] * 16))
        # A few steps ask for facts of their own.
        assert 0 < new.process.log().count("asking GET /props") < 8


def test_past_the_limits_of_time_and_places_comes_a_refusal(testbed, tmp_path):
    lowered = (
        "from fixserve.gateway import request_gate as g; g.BODY_SECONDS, g.MAX_REQUESTS = 1, 2\n"
        "from fixserve_cli.main import main; main()"
    )
    binary = testbed("9222", "llama-server").environment.binary
    launch = ("--binary", binary, "llama-server", "-m", tiny_gguf("dense"), *USUAL_FLAGS)
    with started(tmp_path, sys.executable, "-c", lowered, *launch) as small:
        with begin(small, {}, missing=9) as slow:
            assert b" 408 " in slow.recv(99)
        with begin(small, ENDLESS), begin(small, ENDLESS):
            eventually(lambda: busy_slots(small) == 2)
            assert (one_token(small).status, small.get("/fixserve/status").status) == (429, 200)


@pytest.mark.parametrize(
    "bulk", [{"user": "é\ud83d\ude00" * 2**21}, {"user": [0] * 300_000}], ids=["long", "many"]
)
def test_the_fixes_apply_to_a_large_body_too(server, bulk):
    body = {"prompt": "Hi", "max_tokens": 3, "stop": "e", "mirostat": 3, **GREEDY_WORDS}
    small, large = (server.post("/v1/completions", body | more) for more in ({}, bulk))
    assert (large.ok, large.text) == (True, small.text)
    cut = server.post("/v1/completions", json.dumps(body | bulk).encode()[:-1])
    assert (cut.status, cut.error["code"]) == (400, "invalid_json")


def test_a_large_body_is_split_without_loss():
    body = {"a": 1, "messages": ["é" * bodies.LARGE_BYTES, "\ud83d"], "b": [0] * 2**20, "c": None}
    small, bulk = asyncio.run(bodies.BodyParser().parse([json.dumps(body).encode()]))
    assert small.fields == {"a": 1, "c": None}
    data = small.encode(small.fields)
    assert json.loads(b"".join([data[:-1], b",", *bulk])) == body


_HOSTILE = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from contextlib import suppress
with suppress(ValueError):  # macOS has no such cap, so the peak is checked at the end
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
from fixserve_patches.shared.grammar.bounds import GrammarError, expand_large_bounds
from fixserve_patches.shared.grammar.schemas import Rewriter
from fixserve_patches.shared.grammar.syntax import check_grammar
units = ["[", '"', "<", "{", "{1 ", " ", "(", "\\\\", "x", "a+", "+", "a|", "bound", "{9999}", ")?"]
for unit in units:
    text = unit * (200_000 // len(unit))
    for start in ("a{1", "bound", ""):
        grammar = f"root ::= {start}{text}\\na ::= root"
        for check in (expand_large_bounds, check_grammar):
            with suppress(GrammarError):
                check(grammar)
    for pattern in (f"^{text}$", "^" + "(" * 9 + "a" * 50_000 + "){9999}" * 9 + text[:999]):
        Rewriter(exact=True).rewrite({"anyOf": [{"pattern": pattern}] * 99})
assert sys.platform != "darwin" or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**30
"""


@pytest.mark.full
def test_work_on_a_grammar_is_linear_and_bounded():
    """At this size any of them took hours when it was quadratic."""
    done = run(sys.executable, "-c", _HOSTILE)
    assert (done.returncode, done.stderr) == (0, "")


def test_open_brackets_get_the_servers_own_refusal(server):
    schema = {"type": "string", "pattern": f"^{stalling.OPEN_BRACKETS}$"}
    assert server.complete("Hi", json_schema=schema).status == 400
    assert server.complete("Hi", grammar=f"root ::= {stalling.OPEN_BRACKETS}").status == 400
