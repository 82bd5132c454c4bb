"""Plays the session on the bare server and then under fixserve. One model is loaded at a time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fixserve_compat.architectures.session import machine, servers
from fixserve_compat.architectures.session.results import FIRST_TURN, Session, Side
from fixserve_compat.architectures.session.sizing import TASK, Sizes, sizes_for, warm_up
from fixserve_compat.architectures.session.timing import Timer
from fixserve_compat.architectures.subject import Model
from fixserve_compat.harness.lab import CallError, Lab
from fixserve_compat.harness.live import LiveServer
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.workloads.chats import Messages
from fixserve_compat.workloads.requests import words

# Each side has two starts and seven turns.
STEPS = 2 * (2 + 7)
# Long enough for an idle server to begin saving its caches.
_PAUSE_SECONDS = 3
# A server that has died gives no metrics to index.
_CANNOT_GO_ON = (CallError, RuntimeError, OSError, LookupError)

Announce = Callable[[str], object]


def measure(testbed: Testbed, model: Model, announce: Announce) -> Session:
    """Run both sides. `announce` is told of each step. A failure is part of the result."""
    session = Session(machine.description(), "an unknown device", machine.MEMORY_MEASURE)
    with testbed.unpatched() as lab, _noting_failure(session.bare):
        bare = _Agent(lab, model, session.bare, lambda step: announce(f"bare: {step}"))
        with _noting_failure(session.bare):
            bare.work()
        session.device = servers.device_of(lab)
    with testbed.patched() as lab, _noting_failure(session.patched):
        patched = _Agent(lab, model, session.patched, lambda step: announce(f"fixserve: {step}"))
        patched.sizes = bare.sizes
        patched.work()
    return session


@contextmanager
def _noting_failure(side: Side) -> Iterator[None]:
    try:
        yield
    except _CANNOT_GO_ON as error:
        side.error = side.error or (str(error).strip() or repr(error)).splitlines()[-1][:300]


class _Agent:
    """Holds one chat with one side, and notes each turn there."""

    def __init__(self, lab: Lab, model: Model, side: Side, announce: Announce) -> None:
        self._lab = lab
        self._model = model
        self._side = side
        self._announce = announce
        self._chat: Messages = []
        self.sizes: Sizes | None = None

    def work(self) -> None:
        with self._serving("loading the model") as (server, timer):
            if self.sizes is None:
                self.sizes = sizes_for(timer, servers.context_of(self._lab, self._model, server))
            else:
                warm_up(timer)
            server.timeout = self.sizes.timeout_seconds
            self._before_the_restart(timer, self.sizes)
            self._note_memory(server)
        with self._serving("restarting") as (server, timer):
            warm_up(timer)
            server.timeout = self.sizes.timeout_seconds
            self._say(timer, "after a restart", "Once more.")
            self._note_memory(server)

    def _before_the_restart(self, timer: Timer, sizes: Sizes) -> None:
        system = {"role": "system", "content": f"You are an agent. {words(sizes.system_words)}"}
        self._chat = [system]
        self._say(timer, FIRST_TURN, "Begin.")
        self._chat = [system]
        self._say(timer, "new chat", "Here is other work.")
        before_the_files = list(self._chat)
        self._say(timer, "next turn", f"A file: {words(sizes.file_words, 1)}.")
        self._say(timer, "third turn", f"One more: {words(sizes.file_words, 2)}.")
        self._chat = before_the_files
        self._say(timer, "edit", f"Take this instead: {words(sizes.file_words, 3)}.")
        time.sleep(_PAUSE_SECONDS)
        self._say(timer, "after a pause", "Go on.")

    def _say(self, timer: Timer, name: str, text: str) -> None:
        assert self.sizes is not None
        self._announce(name)
        self._chat.append({"role": "user", "content": f"{text} {TASK}"})
        turn, reply = timer.ask(name, self._chat, self.sizes.reply_tokens)
        self._side.turns.append(turn)
        # A reply that is cut short may be all reasoning, which a client does not send back.
        self._chat.append({"role": "assistant", "content": reply or "Done."})

    @contextmanager
    def _serving(self, step: str) -> Iterator[tuple[LiveServer, Timer]]:
        self._announce(step)
        with servers.started(self._lab, self._model) as server:
            yield server, Timer(self._lab.environment.server.name, server, self._model.path)

    def _note_memory(self, server: LiveServer) -> None:
        peaks = (self._side.peak_memory_bytes, servers.peak_memory(server))
        self._side.peak_memory_bytes = max(filter(None, peaks), default=None)
