"""Times a turn after a pause, in which the server may have begun to save a large state."""

import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.turns import stopped
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.storage.serving import Served, files_in, folder_of, model_of, serve
from fixserve_compat.workloads.chats import Messages
from fixserve_compat.workloads.requests import require, words

# A save begins after 2 s at the earliest, so most of these end just after that.
PAUSES = (0.2, 1.0, 2.1, 2.25, 2.5, 3.0, 5.0, 10.0)
_STATE_BYTES = 300_000_000
_ROW_BYTES = {"wide": 2**16, "deep": 2**18}
# Each server's model and flags. Small steps spare MLX half of the first prompt's attention.
_SETUPS: dict[str, tuple[str, tuple[object, ...]]] = {
    "mlx-lm": ("deep", ("--prefill-step-size", 128)),
    "mlx-vlm": ("deep", ("--prefill-step-size", 128)),
    "llama-cpp": ("wide", ()),
    "llama-server": ("wide", ("-np", 1)),
}
# The words of each later message. One makes a turn of over a second on MLX.
_TURN_WORDS = {"wide": 16, "deep": 1}
_CONTEXT = 6144
_PAIRS_PER_ROUND = 6
_MOST_ROUNDS = 4
_SAVING_SECONDS = 120
# With this the hour's allowance never spares the server a save.
_LARGE_ALLOWANCE = {"FIXSERVE_DISK_CACHE_BYTES": "100GB"}
_OWN_CACHE = {"APC_ENABLED": "1", "APC_DISK_ENABLED": "0"}
# A virtual machine gives memory that has been free for 2 s back to its host, and is slow to get it
# again. That alone can make a turn after such a pause take 1.7 times as long, so glibc keeps it.
_KEPT_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
}


@dataclass
class _Chat:
    """One server's chat, with the times of its turns by the pause before them."""

    served: Served
    first_words: int
    turn_words: int
    messages: Messages = field(default_factory=list)
    milliseconds: dict[float, list[float]] = field(default_factory=lambda: defaultdict(list))
    most_on_disk: int = 0

    def turn(self) -> float:
        """Send one more message, and return the milliseconds until its reply has ended."""
        text = words(self.turn_words if self.messages else self.first_words, len(self.messages))
        self.messages.append({"role": "user", "content": text})
        began = time.perf_counter()
        reply = require(self.served.ask(self.messages, max_tokens=2, logprobs=False))
        seconds = time.perf_counter() - began
        self.messages.append({"role": "assistant", "content": reply.text})
        return 1000 * seconds

    def run_round(self) -> None:
        """Time one turn after each pause."""
        self.turn()
        for pause in PAUSES:
            end = time.perf_counter() + pause
            self.remove_files()
            time.sleep(max(end - time.perf_counter(), 0))
            self.milliseconds[pause].append(self.turn())

    def remove_files(self) -> None:
        """Leave the server its whole state to write again, and note how much it had written."""
        folder = folder_of(self.served.lab)
        files = {name: size for name, size in files_in(folder).items() if "unfinished" not in name}
        self.most_on_disk = max(self.most_on_disk, sum(files.values()))
        for name in files:
            (folder / name).unlink(missing_ok=True)


def measure(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Return one pair for each of `PAUSES`, so that the figure is the ratio of the worst."""
    name = testbed.environment.server.name
    result = Comparison(f"after-a-pause-{name}", "ms", "peak ratio at most", 1.15)
    variables = _LARGE_ALLOWANCE | _OWN_CACHE | _KEPT_MEMORY
    kind, flags = _SETUPS[name]
    tokens = _STATE_BYTES // _ROW_BYTES[kind]
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        model = model_of(bare, kind)
        start = partial(serve, context=_CONTEXT, gateway=True, fresh=True, seconds=900)
        with (
            start(bare, model, *flags, variables=variables) as first,
            start(fixed, model, *flags, variables=variables) as second,
        ):
            chats = [_Chat(served, tokens, _TURN_WORDS[kind]) for served in (first, second)]
            _run_rounds(chats, min(max(1, pairs // _PAIRS_PER_ROUND), _MOST_ROUNDS))
            _require_a_save(chats[1])
    for pause in PAUSES:
        result.add(*(statistics.median(chat.milliseconds[pause]) for chat in chats))
    return [result]


def _run_rounds(chats: list[_Chat], rounds: int) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(_Chat.turn, chats))
    order = [chats, chats[::-1]]
    for _ in range(rounds):
        for chat, other in order:
            with stopped(other.served.server):
                chat.run_round()
        order.reverse()  # which cancels a steady drift in the machine's speed


def _require_a_save(chat: _Chat) -> None:
    """Fail if the server met the target by never saving."""
    deadline = time.monotonic() + _SAVING_SECONDS
    while chat.most_on_disk < _STATE_BYTES:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the state was not on disk after {_SAVING_SECONDS} s of idleness")
        time.sleep(0.2)
        files = files_in(folder_of(chat.served.lab))
        chat.most_on_disk = sum(size for name, size in files.items() if "unfinished" not in name)
