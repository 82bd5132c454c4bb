"""Cases in router mode, where each model has a process of its own."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.llama_server.serving import GREEDY_WORDS, computed_so_far, route
from fixserve_compat.workloads.chats import COLD_EDIT_ALLOWANCE, edited, history
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import require, words

_KINDS = ("dense", "deltanet")


def pid_of(server: LiveServer, model: str) -> int:
    """Return the pid of the process that serves a router's model."""
    import psutil

    assert server.process is not None
    processes = psutil.Process(server.process.pid).children(recursive=True)
    living = (each for each in processes if each.status() != psutil.STATUS_ZOMBIE)
    return int(next(each.pid for each in living if model in each.cmdline()))


def full_caches_of_two_models(lab: Lab) -> Evidence:
    """Each model gets four requests of 61 + 200 tokens at once, and has a pool of 512."""
    with route(lab, "-np", 4, "-kvu", kinds=_KINDS, context=512) as server:

        def ask(order: tuple[str, int]) -> Reply:
            model, seed = order
            body = {"model": model, "max_tokens": 200, "ignore_eos": True, **GREEDY_WORDS}
            return server.complete(words(61, seed), **body)

        orders = list(product(_KINDS, range(4)))
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(ask, orders))
        yield Check("all complete", all(r.ok for r in replies), "; ".join(map(str, replies)))
        alone = [ask(order).text for order in orders[::3]]
        yield Check("as they do alone", [reply.text for reply in replies[::3]] == alone)
        yield Check.equal("restarts", restarts(server), 0)


def hybrid_chat_behind_a_router(lab: Lab) -> Evidence:
    """A chat is resumed and edited on a dense and a hybrid model, in turn."""
    chat = history(6, system=200, size=70)
    with route(lab, "--metrics", "-np", 1, kinds=_KINDS) as server:
        for model in _KINDS:
            require(server.chat(chat, model=model, max_tokens=2, **GREEDY_WORDS))
        for turn in (5, 2):
            computed = {}
            messages = edited(chat, "user", turn)
            for model in _KINDS:
                before = computed_so_far(server, model)
                require(server.chat(messages, model=model, max_tokens=4, **GREEDY_WORDS))
                computed[model] = computed_so_far(server, model) - before
            holds = computed["deltanet"] <= computed["dense"] + COLD_EDIT_ALLOWANCE
            yield Check(f"an edit of turn {turn}: little is computed", holds, str(computed))


def death_of_a_routed_model(lab: Lab) -> Evidence:
    """One model's process gets SIGKILL in the middle of a stream."""
    with route(lab, kinds=_KINDS) as server:
        for model in _KINDS:
            body = {
                "prompt": "Hi",
                "model": model,
                "max_tokens": 400,
                "stream": True,
                "ignore_eos": True,
                **GREEDY_WORDS,
            }
            right = require(server.post("/v1/completions", body))
            events = count()
            pid = pid_of(server, model)

            def kill(pid: int = pid, events: "count[int]" = events) -> None:
                if next(events) == 3:
                    os.kill(pid, signal.SIGKILL)

            reply = server.post("/v1/completions", body, kill)
            holds = reply.ok and reply.text == right.text and pid_of(server, model) != pid
            yield Check(f"{model}: the stream ends as it would have", holds, str(reply))
        yield Check.equal("restarts of the router", restarts(server), 0)


CASES = [
    Case("llama-server.graceful-decode", full_caches_of_two_models),
    Case("llama-server.checkpoint-rescue", hybrid_chat_behind_a_router),
    Case("llama-server.supervision", death_of_a_routed_model, injected=True),
]
