"""Runs a bare and a patched server side by side, and puts questions to them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from fixserve_compat import Lab
from fixserve_compat.differential.answers import Answer
from fixserve_compat.differential.claims import claims_for
from fixserve_compat.differential.difference import Difference
from fixserve_compat.differential.setups import Setup
from fixserve_compat.differential.wire import Question, ask
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.soak.subjects import SUBJECTS


class Side:
    """One of the two servers."""

    def __init__(self, setup: Setup, lab: Lab) -> None:
        self.lab = lab
        self._setup = setup
        self._is_bare_mlx_lm = lab.environment.server.name == "mlx-lm" and not lab.patched
        self._running = ExitStack()

    def start(self) -> None:
        """Start a new server, in place of any that runs."""
        self.stop()
        self.server = self._running.enter_context(self._setup.start(self.lab))

    def stop(self) -> None:
        self._running.close()

    def ask(self, question: Question) -> Answer:
        return ask(self.server.port, question, sorts_logprobs=self._is_bare_mlx_lm)

    def ask_and_recover(self, question: Question) -> Answer:
        """Ask, and replace a server that has died, so that one crash is one difference."""
        answer = self.ask(question)
        if answer.error == ConnectionRefusedError.__name__:  # it died after its last answer
            self.start()
            answer = self.ask(question)
        if not answer.ok and (answer.status is None or self._has_lost_a_thread()):
            self.start()
        return answer

    def _has_lost_a_thread(self) -> bool:
        process = self.server.process
        assert process is not None
        return process.has_lost_a_thread() or "generation thread died" in process.log()


class Pair:
    """A bare and a patched server of one release, with the same model and flags."""

    def __init__(
        self, testbed: Testbed, bare: Side, patched: Side, pool: ThreadPoolExecutor
    ) -> None:
        self.name = testbed.environment.server.name
        self.release = f"{self.name} {testbed.environment.version}"
        self.model = SUBJECTS[self.name].model(bare.lab)
        self.bare = bare
        self.patched = patched
        self._fix_ids = testbed.registry.fixes
        self._pool = pool

    def ask_bare(self, question: Question, *, cold: bool = False) -> Answer:
        """Ask the bare server. With `cold`, start a new one first."""
        if cold:
            self.bare.start()
        return self.bare.ask_and_recover(question)

    def compare(self, question: Question) -> Difference:
        """Ask both servers at once."""
        patched = self._pool.submit(self.patched.ask, question)
        bare = self.ask_bare(question)
        return Difference(self, question, bare, patched.result())

    def claimant(self, difference: Difference) -> str | None:
        """Return the id of the fix whose claim covers a difference, if there is one."""
        if difference.patched_equals(difference.bare):
            places = difference.places_that_differ(difference.bare)
            if not places:
                return None
            return f"{self.name}.{difference.fix_that_adds(places[0], difference.bare)}"
        for claim in claims_for(difference):
            fix_id = f"{self.name}.{claim.fix}"
            if fix_id in self._fix_ids and claim.covers(difference):
                return fix_id
        return None


@contextmanager
def start_pair(testbed: Testbed, setup: Setup) -> Iterator[Pair]:
    """Start both servers at once, and stop them afterwards."""
    with ExitStack() as stack:
        bare = Side(setup, stack.enter_context(testbed.unpatched()))
        patched = Side(setup, stack.enter_context(testbed.patched()))
        stack.callback(bare.stop)
        stack.callback(patched.stop)
        pool = stack.enter_context(ThreadPoolExecutor())
        pair = Pair(testbed, bare, patched, pool)
        starting = pool.submit(patched.start)
        bare.start()
        starting.result()
        yield pair
