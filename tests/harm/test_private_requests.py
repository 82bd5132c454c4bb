"""A private request leaves nothing on disk, and costs no other request its files."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from tiers import slow

from fixserve_compat.storage.restarts import chat, with_two_models
from fixserve_compat.storage.serving import (
    Served,
    files_in,
    folder_of,
    let_it_write,
    model_of,
    serve,
)
from fixserve_compat.workloads.requests import require, words

SERVERS = {"mlx-lm": "0.32.2", "mlx-vlm": "0.8.6", "llama-cpp": "0.3.16", "llama-server": "9222"}
OTHERS = [
    ("mlx-lm", "0.30.7"),
    ("mlx-vlm", "0.6.17"),
    ("llama-cpp", "0.3.38"),
    ("llama-server", "8646"),
    ("llama-server", "1!1.0.0"),
]
IN_CI = [("llama-cpp", "0.3.16", "hybrid"), ("llama-server", "9222", "hybrid")]
PRIVATE = [{"store": False}, {"cache_prompt": False}, {"prompt_cache_retention": "in_memory"}]
REPLY_TOKENS = 8
pytestmark = pytest.mark.full


def end(served):
    os.kill(served.server.process.pid, signal.SIGTERM)
    while served.server.process.poll() is None:
        time.sleep(0.01)


def longest_on_disk(lab):
    """A file's name tells the last token that it holds."""
    return max((int(name.split("-")[3]) for name in files_in(folder_of(lab))), default=0)


def last_change(lab):
    """A file that was written and removed again changes this too."""
    return folder_of(lab).stat().st_mtime_ns


@contextmanager
def as_an_agent(served):
    served.server.headers["X-Fixserve-Agent"] = "codex"
    yield
    del served.server.headers["X-Fixserve-Agent"]


def requests_in_each_api(served):
    system, *messages = chat(1, "C")
    yield "/v1/chat/completions", served.body(chat(1, "D"), stream=True)
    yield "/v1/chat/completions", served.body(chat(1, "E"), n=2)
    yield "/v1/messages", {"system": system["content"], "messages": messages, "max_tokens": 2}
    yield "/v1/responses", {"input": words(120, 1), "max_output_tokens": 16}
    if served.lab.environment.server.name != "mlx-vlm":
        yield "/v1/completions", {"prompt": words(120, 2), "max_tokens": 2}


@pytest.mark.parametrize(
    ("name", "version", "kind"),
    [
        (name, version, kind) if (name, version, kind) in IN_CI else slow(name, version, kind)
        for name, version in [*SERVERS.items(), *OTHERS]
        for kind in ("dense", "hybrid")
    ],
)
def test_only_requests_that_allow_it_reach_the_disk(labs, name, version, kind):
    lab = labs(name, version)
    with serve(lab, model_of(lab, kind), gateway=True) as served:
        model = {"model": served.model} if served.model else {}
        for index, (route, body) in enumerate(requests_in_each_api(served)):
            fields = {"store": False} if route == "/v1/responses" else PRIVATE[index % 3]
            reply = served.server.post(route, body | model | fields)
            assert (reply.status, reply.error) == (200, None), route
        require(served.ask(chat(1, "F"), store=False, padding=" " * 9 * 2**20))
        first = require(served.ask(chat(2, "G"), store=False)).usage["prompt_tokens"]
        assert served.turn(chat(3, "G"), store=False).computed < first / 2
        let_it_write(lab)
        assert not folder_of(lab).exists()

        with as_an_agent(served):
            public = require(served.ask(chat(1), store=False)).usage["prompt_tokens"]
        let_it_write(lab)
        assert public - 16 <= longest_on_disk(lab) <= public + REPLY_TOKENS

        # These share the system prompt of the public chat, or go on from it.
        before = last_change(lab)
        require(served.ask(chat(3, topic="Secret"), store=False))
        require(served.ask(chat(3), store=False))
        let_it_write(lab)
        assert last_change(lab) == before

        # Nothing is idle between these, and the exit writes what it can.
        with ThreadPoolExecutor() as pool:
            beside = pool.submit(served.ask, chat(4, "H"), store=False)
            require(served.ask(chat(1, "B")))
            require(beside.result())
        require(served.ask(chat(1, "B")))
        require(served.ask(chat(4, "B"), store=False))
        end(served)
    assert longest_on_disk(lab) <= public + REPLY_TOKENS


@pytest.mark.parametrize("name", ["mlx-lm", "mlx-vlm", "llama-cpp"])
def test_a_public_chat_is_saved_and_its_private_sequel_is_not_without_a_gateway(labs, name):
    lab = labs(name, SERVERS[name])
    with serve(lab, model_of(lab, "sliding")) as served:
        public = require(served.ask(chat(1))).usage["prompt_tokens"]
        for turns, fields in enumerate(PRIVATE, 2):
            require(served.ask(chat(turns), **fields))
        end(served)
    assert public - 16 <= longest_on_disk(lab) <= public + REPLY_TOKENS


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVERS)
def test_a_change_of_model_writes_only_the_public_chat(labs, name):
    lab = labs(name, SERVERS[name])
    if name.startswith("mlx"):
        first, second = model_of(lab, "hybrid"), model_of(lab, "dense")
        started = serve(lab, first)
    else:
        first, second = "hybrid", "dense"
        started = with_two_models(lab)
    with started as running:
        served = Served(lab, getattr(running, "server", running), first)
        require(served.ask(chat(4), store=False))
        public = require(served.ask(chat(1, "B"))).usage["prompt_tokens"]
        require(served.ask(chat(4, "C"), model=second, store=False))
        require(served.ask([{"role": "user", "content": "Load it."}]))
        let_it_write(lab)
    assert public - 16 <= longest_on_disk(lab) <= public + REPLY_TOKENS


@pytest.mark.parametrize("version", ["9222", slow("1!1.0.0")])
def test_llama_server_saves_the_public_slot_beside_a_private_one(labs, version):
    lab = labs("llama-server", version)
    with serve(lab, model_of(lab, "dense"), "-np", 2) as served:
        public = require(served.ask(chat(1), id_slot=0)).usage["prompt_tokens"]
        require(served.ask(chat(3), id_slot=1, store=False))
        let_it_write(lab)
        assert public <= longest_on_disk(lab) <= public + REPLY_TOKENS

        # The refused request puts its number on the private slot, and leaves its tokens there.
        require(served.ask(chat(1, "B"), id_slot=0))
        refused = served.server.post("/completion", {"prompt": words(3000), "id_slot": 1})
        assert refused.status == 400
        require(served.ask(chat(1), id_slot=0))
        end(served)
    assert longest_on_disk(lab) <= public + REPLY_TOKENS


def test_llama_server_saves_nothing_after_a_private_request_if_it_lists_no_slots(labs):
    lab = labs("llama-server", "9222")
    with serve(lab, model_of(lab, "dense"), "-np", 2, "--no-slots") as served:
        require(served.ask(chat(3), id_slot=1, store=False))
        require(served.ask(chat(1), id_slot=0))
        assert "--no-slots" in str(served.server.get("/fixserve/status").events)
        end(served)
    assert not folder_of(lab).exists()
