"""Measures what the disk cache saves after a restart, and what it costs while a server runs."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count

from fixserve_compat import Lab, LiveServer
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.turns import add_speeds, seconds_in_turns
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.llama_cpp.serving import smollm_gguf
from fixserve_compat.llama_server.serving import GREEDY_WORDS
from fixserve_compat.storage.serving import (
    Served,
    files_in,
    folder_of,
    let_it_write,
    model_of,
    serve,
)
from fixserve_compat.workloads.chats import Messages, history
from fixserve_compat.workloads.requests import require, words

_LLAMA = ("llama-cpp", "llama-server")
SERVERS = ("mlx-lm", "mlx-vlm", *_LLAMA)
SETUPS = [
    *((server, kind) for server in SERVERS for kind in ("dense", "sliding", "hybrid")),
    *((server, "smollm2") for server in _LLAMA),
]
_TOKENS = 8000
_CONTEXT = 9000
_PAIRS_PER_ROUND = 4
_WARM_TURNS = 12
_SAVING_SECONDS = 120
_NO_DISK = {"FIXSERVE_DISK_CACHE_BYTES": "0"}
_ONE_TOKEN = {"max_tokens": 1, "logprobs": False}


def _chat(name: object, turns: int) -> Messages:
    """Return a long chat, to which each turn adds about 20 tokens."""
    rest = [message for message in history(turns, size=1)[1:] if message["role"] != "tool"]
    return [{"role": "system", "content": f"{name} {words(_TOKENS)}"}, *rest]


def first_token(testbed: Testbed, kind: str, pairs: int) -> list[Comparison]:
    """Time a chat's next turn on a server that was killed while idle, and has started again."""
    name = testbed.environment.server.name
    result = Comparison(f"restart-{name}-{kind}", "ms", "ratio at most", 1 / 20)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        model = smollm_gguf() if kind == "smollm2" else model_of(bare, kind)
        threads = ("-t", 2, "-tb", 2) if name == "llama-server" else ("--n_threads_batch", 2)
        flags = threads if kind == "smollm2" else ()
        start = partial(serve, context=_CONTEXT, gateway=True, fresh=True, seconds=1200)
        for round_ in range(max(1, pairs // _PAIRS_PER_ROUND)):
            with start(fixed, model, *flags) as served:
                before = files_in(folder_of(fixed))
                require(served.ask(_chat(round_, 2), max_tokens=2, logprobs=False))
                _wait_for_a_save(fixed, before)
                let_it_write(fixed)
            with start(bare, model, *flags) as first, start(fixed, model, *flags) as second:
                sides = {served.server: served for served in (first, second)}
                seconds_in_turns(list(sides), partial(_ask, sides, history(1, system=40)))
                seconds = seconds_in_turns(list(sides), partial(_ask, sides, _chat(round_, 3)))
                result.add(seconds[0] * 1000, seconds[1] * 1000)
    return [result]


def _wait_for_a_save(lab: Lab, before: dict[str, int]) -> None:
    """Wait until a new file appears. The larger a state, the longer the pause that it needs."""
    deadline = time.monotonic() + _SAVING_SECONDS
    while files_in(folder_of(lab)).keys() <= before.keys() and time.monotonic() < deadline:
        time.sleep(0.2)


def _ask(sides: dict[LiveServer, Served], messages: Messages, server: LiveServer) -> None:
    require(sides[server].ask(messages, **_ONE_TOKEN))


def cost(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Compare two patched servers, of which the first has no disk cache and no memory budget."""
    name = testbed.environment.server.name
    turns = Comparison(f"disk-cost-{name} warm turns", "turns/s", "ratio at least", 0.98)
    speed = Comparison(f"disk-cost-{name} throughput", "tokens/s", "ratio at least", 0.98)
    with testbed.patched() as first, testbed.patched() as second:
        model = model_of(first, "hybrid")
        off = _NO_DISK | {"FIXSERVE_DISABLE": "*.memory-budget,*.abandoned-requests"}
        starts = [partial(_server, first, model, off), partial(_server, second, model, {})]
        add_speeds(turns, pairs, starts, partial(_warm_turns, {}, model), _WARM_TURNS)
        add_speeds(speed, pairs, starts, partial(_reply, model), 300)
    return [turns, speed]


@contextmanager
def _server(lab: Lab, model: str, variables: dict[str, str]) -> Iterator[LiveServer]:
    own = {"FIXSERVE_CACHE_DIR": tempfile.mkdtemp(dir=lab.directory), **variables}
    with serve(lab, model, context=_CONTEXT, gateway=True, variables=own) as served:
        yield served.server


def _warm_turns(
    numbers: dict[LiveServer, Iterator[int]], model: str, turns: int, server: LiveServer
) -> int:
    """Add some turns to a server's chat. The first call, which is not timed, does the prefill."""
    turn_numbers = numbers.setdefault(server, count(1))
    for _ in range(turns):
        chat = _chat("A", next(turn_numbers))
        require(server.chat(chat, model=model, max_tokens=8, **GREEDY_WORDS))
    return turns


def _reply(model: str, tokens: int, server: LiveServer) -> int:
    require(server.chat(history(1), model=model, max_tokens=tokens, stream=True, **GREEDY_WORDS))
    return tokens
