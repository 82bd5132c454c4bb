"""Measures what fixserve adds to a turn that the server already serves from its cache."""

import time
from functools import partial

from fixserve_compat import LiveServer
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.scenes import LONG, SETUPS
from fixserve_compat.harness.memory import cpu_seconds
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.llama_server.serving import serve
from fixserve_compat.workloads.chats import Messages, history
from fixserve_compat.workloads.requests import require, words

NAMES = [name for name in SETUPS if "next turn" not in SETUPS[name].recomputing]
_TURNS_PER_PAIR = 2
_MESSAGES = 2000


def added_time(testbed: Testbed, name: str, pairs: int) -> list[Comparison]:
    """Time two tokens after a turn of about 70, in a context of 8,000. The other server is idle."""
    setup = SETUPS[name]
    result = Comparison(f"warm-turn-{name}", "ms", "difference at most", 10)
    with (
        testbed.unpatched() as bare,
        testbed.patched() as fixed,
        setup.serve(bare) as first,
        setup.serve(fixed) as second,
    ):
        chat = [{"role": "system", "content": words(LONG - 2000)}, *_turns(history(9, size=20))]
        for server in (first, second):
            setup.ask(chat, server)
        for turn in range(min(pairs * _TURNS_PER_PAIR, 30)):
            chat += [{"role": role, "content": words(30, turn)} for role in ("assistant", "user")]
            sides = (partial(_timed, name, chat, server) for server in (first, second))
            result.add_pairs(1, *sides)
    return [result]


def _turns(chat: Messages) -> Messages:
    return [message for message in chat[1:] if message["role"] != "tool"]


def _timed(name: str, chat: Messages, server: LiveServer) -> float:
    time.sleep(0.05)  # for what the other does once a reply has gone
    began = time.perf_counter()
    SETUPS[name].ask(chat, server)
    return 1000 * (time.perf_counter() - began)


def long_chat_cpu(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Measure the CPU time of the gateway and llama-server together, on the tiny hybrid model."""
    result = Comparison("warm-turn-cpu-2000-messages", "ms", "ratio at most", 1.15)
    start = partial(serve, kind="hybrid", context=32768, seconds=1200)
    with (
        testbed.unpatched() as bare,
        testbed.patched() as fixed,
        start(bare, "-np", 1) as first,
        start(fixed, "-np", 1) as second,
    ):
        roles = ("user", "assistant")
        chat = [{"role": roles[n % 2], "content": words(2, n)} for n in range(_MESSAGES + 1)]
        for server in (first, second):
            _cpu(chat, server)
        for turn in range(pairs * _TURNS_PER_PAIR):
            chat += [{"role": role, "content": words(2, turn)} for role in reversed(roles)]
            result.add_pairs(1, *(partial(_cpu, chat, server) for server in (first, second)))
    return [result]


def _cpu(chat: Messages, server: LiveServer) -> float:
    before = cpu_seconds(server)
    require(server.chat(chat, max_tokens=2, temperature=0))
    time.sleep(0.05)
    return 1000 * (cpu_seconds(server) - before)
