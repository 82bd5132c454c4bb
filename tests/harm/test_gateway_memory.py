"""The gateway's memory goes back to where it began, however much has passed through it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fixserve_compat.llama_server.serving import GREEDY_WORDS
from fixserve_compat.storage.serving import files_in, folder_of, model_of, serve
from fixserve_compat.workloads.requests import require, words

ALLOWED_BYTES = 20 * 10**6
pytestmark = pytest.mark.full


def resident(served):
    return psutil.Process(served.server.process.pid).memory_info().rss


def assert_it_returns(served, start):
    """The gateway gives memory back when it is idle."""
    deadline = time.monotonic() + 30
    while resident(served) > start + ALLOWED_BYTES and time.monotonic() < deadline:
        time.sleep(0.1)
    print(f"from {start / 1e6:.1f} MB to {resident(served) / 1e6:.1f} MB")
    assert resident(served) <= start + ALLOWED_BYTES


def question(number, size):
    return [{"role": "user", "content": f"Chat {number}: {words(size, number)}"}]


@pytest.mark.parametrize(
    ("name", "version", "mebibytes", "count"),
    [
        ("llama-server", "9222", 9, 8),
        ("llama-server", "1!1.0.0", 7, 8),
        pytest.param("llama-server", "9222", 9, 200, marks=pytest.mark.slow),
        pytest.param("llama-server", "1!1.0.0", 7, 40, marks=pytest.mark.slow),
        pytest.param("llama-cpp", "0.3.16", 9, 40, marks=pytest.mark.slow),
    ],
)
def test_after_large_bodies(labs, name, version, mebibytes, count):
    """The gateway parses a body of up to 8 MiB whole, and leaves most of a larger one as bytes."""
    lab = labs(name, version)
    with serve(lab, model_of(lab, "dense"), gateway=True, fresh=True) as served:
        start = resident(served)
        for number in range(count):
            (message,) = question(number, 80)
            padded = message | {"padding": str(number % 10) * mebibytes * 2**20}
            require(served.ask([padded], max_tokens=1))
        assert_it_returns(served, start)


@pytest.mark.parametrize("count", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_after_large_responses_that_are_stored(labs, count):
    """Several are sent at once, so that each of the gateway's threads reads one."""
    lab = labs("llama-server", "9222")
    with serve(lab, model_of(lab, "dense"), fresh=True) as served:

        def respond(**fields):
            body = {"max_output_tokens": 1, **GREEDY_WORDS, **fields}
            return served.server.post("/v1/responses", body).events[0]

        def respond_to_a_large_one(number):
            (message,) = question(number, 80)
            return respond(input=[message | {"padding": str(number % 10) * 9 * 2**20}])

        start = resident(served)
        with ThreadPoolExecutor(4) as pool:
            assert all("usage" in made for made in pool.map(respond_to_a_large_one, range(count)))
        made = respond_to_a_large_one(count)
        continued = respond(input="Go on", previous_response_id=made["id"])
        assert continued["usage"]["input_tokens"] > made["usage"]["input_tokens"]
        assert_it_returns(served, start)


@pytest.mark.parametrize("count", [30, pytest.param(2000, marks=pytest.mark.slow)])
def test_after_chats_that_are_saved_and_evicted(labs, count, tmp_path):
    """The gateway is made to save after each request, into a folder that holds only a few."""
    (tmp_path / "sitecustomize.py").write_text(
        "from fixserve_patches.shared.disk import allowance, pauses\n"
        "pauses.IDLE_SECONDS = allowance.HOUR = 0\n"
    )
    variables = {"PYTHONPATH": str(tmp_path), "FIXSERVE_DISK_CACHE_BYTES": "20MB"}
    lab = labs("llama-server", "9222")
    with serve(
        lab, model_of(lab, "dense"), "-np", 1, "-cram", 16, variables=variables, fresh=True
    ) as served:
        start, seen = resident(served), set()
        for number in range(count):
            body = {"messages": question(number, 700), "max_tokens": 1, **GREEDY_WORDS}
            require(served.server.post("/v1/chat/completions", json.dumps(body).encode()))
            deadline = time.monotonic() + 10
            while len(seen) <= number and time.monotonic() < deadline:
                seen |= {name for name in files_in(folder_of(lab)) if "-slot-" in name}
                time.sleep(0.005)
            assert len(seen) == number + 1
        assert len(files_in(folder_of(lab))) < count / 2
        assert_it_returns(served, start)
