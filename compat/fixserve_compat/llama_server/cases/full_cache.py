"""Cases in which requests overfill the KV cache together, or the output is not UTF-8."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.llama_server.serving import GREEDY_WORDS, draft_flags, is_whole, said, serve
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import words

FIX = "llama-server.graceful-decode"
SHARED_POOL = ("-np", 4, "-kvu")
LONE_BYTE = "117"


def _together(
    lab: Lab, kind: str, flags: Sequence[object] = (), clients: int = 4, **settings: Any
) -> Evidence:
    def ask(server: LiveServer, number: int) -> Reply:
        body = {"prompt": words(61, number).split(" ", 1)[1] + " fig", "ignore_eos": True}
        return server.post("/completion", body | GREEDY_WORDS | settings)

    start = partial(serve, lab, *SHARED_POOL, *flags, kind=kind, context=512)
    with start() as server, ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(partial(ask, server), range(clients)))
        yield Check.equal(f"{kind}: restarts", restarts(server), 0)
    yield Check(f"{kind}: all complete", all(map(is_whole, replies)), "; ".join(map(str, replies)))
    if all(map(is_whole, replies)):
        with start() as fresh:
            for number, reply in enumerate(replies):
                holds = said(reply) == said(ask(fresh, number))
                seen = f"{len(said(reply))} letters"
                yield Check(f"{kind}: request {number} gets its reply alone", holds, seen)


def full_cache(lab: Lab) -> Evidence:
    """Four requests of 61 + 300 tokens share a pool of 512."""
    for kind in ("dense", "deltanet"):
        yield from _together(lab, kind, n_predict=300)


def full_cache_with_a_draft(lab: Lab) -> Evidence:
    """Four requests overfill the pool with drafts of three tokens, which a failed decode splits."""
    for kind in ("dense", "deltanet"):
        yield from _together(lab, kind, draft_flags(lab, kind, 3), n_predict=300, logit_bias={})


def requests_without_a_limit(lab: Lab) -> Evidence:
    """Three requests each go on to the end of the context, streamed and not."""
    for stream in (True, False):
        yield from _together(lab, "dense", clients=3, stream=stream)


def short_request_beside_an_endless_one(lab: Lab) -> Evidence:
    """A request with no max_tokens must not keep the others waiting."""
    with serve(lab, *SHARED_POOL, context=2048) as server, ThreadPoolExecutor() as pool:
        begun = threading.Event()
        endless = {"prompt": "apple", "ignore_eos": True, **GREEDY_WORDS}
        long = pool.submit(server.post, "/completion", endless | {"stream": True}, begun.set)
        begun.wait(server.timeout)
        short = server.complete("banana", stop=[" "], **GREEDY_WORDS)
        yield Check("it ends while the other runs", short.ok and not long.done(), str(short))
        assert server.process is not None
        server.process.kill()


def draft_at_the_end_of_the_context(lab: Lab) -> Evidence:
    """One slot with a draft of eight runs up to the end of its context."""
    with serve(lab, "-np", 1, *draft_flags(lab, "dense", 8), context=256) as server:
        reply = server.complete(words(200), ignore_eos=True, **GREEDY_WORDS)
        yield Check("it ends cleanly", reply.ok, str(reply))
        yield Check("the draft has room", reply.usage["total_tokens"] + 8 <= 256, str(reply.usage))
        for size in (252, 300):
            reply = server.complete(words(size), **GREEDY_WORDS)
            message = reply.error["message"] if reply.status == 400 else ""
            has_numbers = str(size) in message and "256" in message
            yield Check(f"a prompt of {size} gets 400 with the numbers", has_numbers, str(reply))


def lone_byte(lab: Lab) -> Evidence:
    """The model writes bytes that are not UTF-8, among words."""
    biases = GREEDY_WORDS["logit_bias"] | {LONE_BYTE: 31}
    settings = {"logit_bias": biases, "seed": 5, "temperature": 1, "max_tokens": 24}
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    routes: dict[str, dict[str, Any]] = {
        "/completion": {"prompt": "Hi"},
        "/v1/completions": {"prompt": "Hi"},
        "/v1/chat/completions": chat,
    }
    with serve(lab, "--seed", 5) as server:
        for route, body in routes.items():
            replies = [server.post(route, body | settings | {"stream": s}) for s in (False, True)]
            text = said(replies[0])
            counts = (text.count("\ufffd"), text.count(" "))
            holds = all(map(is_whole, replies)) and min(counts) > 0 and sum(counts) == 24
            yield Check(f"{route}: all 24 tokens, with U+FFFD", holds, f"{replies[0]} {text!r}")
            yield Check.equal(f"{route}: the same in a stream", said(replies[1]), text)
        # This route takes no bias, but a random model soon writes such a byte by chance.
        body = chat | {"max_tokens": 500, "temperature": 5, "top_k": 1000}
        replies = [server.post("/v1/messages", body | {"stream": s}) for s in (False, True)]
        holds = all(is_whole(reply) and "\ufffd" in said(reply) for reply in replies)
        yield Check("/v1/messages: U+FFFD", holds, f"{replies[0]}; {replies[1]}")
        yield Check("/v1/messages: the same in a stream", said(replies[1]) == said(replies[0]))


CASES = [
    Case(FIX, full_cache),
    Case(FIX, full_cache_with_a_draft),
    Case(FIX, requests_without_a_limit),
    Case(FIX, short_request_beside_an_endless_one),
    Case(FIX, draft_at_the_end_of_the_context),
    Case(FIX, lone_byte),
]
