"""The case of `fair-prefill`, on either MLX server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fixserve_compat import Check, Evidence, Lab, LiveServer
from fixserve_compat.harness.passes import passes_in
from fixserve_compat.workloads.requests import ONLY_WORDS, require, words

# The server's model has to be made this slow.
SECONDS_A_PASS = 0.02
SECONDS_A_TOKEN = 0.002
_LONGEST_PAUSE_SECONDS = 0.5


def _chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def prompt_beside_a_stream(lab: Lab, server: LiveServer, model: str) -> Evidence:
    """Send a long prompt once a stream has begun, and judge the steps in which it is read."""
    usual: dict[str, Any] = {"model": model, "logit_bias": ONLY_WORDS["logit_bias"]}
    stream = {**usual, "messages": _chat("Go on."), "max_tokens": 80, "stream": True}
    has_begun = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        streamed = pool.submit(server.post, "/v1/chat/completions", stream, has_begun.set)
        has_begun.wait(server.timeout)
        require(server.chat(_chat(words(600)), max_tokens=1, **usual))
    require(streamed.result())
    seconds = max(passes_in(lab.log())) * SECONDS_A_TOKEN
    yield Check(
        "no step holds the stream up", seconds <= _LONGEST_PAUSE_SECONDS, f"{seconds:.2f} s"
    )
