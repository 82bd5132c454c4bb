"""States how large, deep and ambiguous a GBNF grammar may be before llama.cpp sees it.

llama.cpp walks each chain of rules by recursion, and keeps a stack for each way in which the text
so far can be read. Past these limits that overflows its own stack, or takes all memory.
"""

import graphlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fixserve_patches.shared.grammar.bounds import GrammarError
from fixserve_patches.shared.grammar.factoring import factored
from fixserve_patches.shared.grammar.nesting import doubles_with_nesting
from fixserve_patches.shared.grammar.rules import Rules, Symbol, Terminal
from fixserve_patches.shared.grammar.stacks import Stacks

MAX_CHARACTERS = 2**20
MAX_CHAIN = 4000
MAX_PATHS = 20_000_000
MAX_STACKS = 100_000

# Vocabularies have tokens of this many equal characters and more, which one step has to read.
_PROBE_LENGTH = 32
_PROBE_BUDGET = 3 * MAX_STACKS
_PROBE_CHOICES = 16
# Brackets are left to the search for doubling, which takes the grammar after it is factored.
_BRACKETS = frozenset(map(ord, "([{<"))
_COMMON_CHARACTERS = tuple(map(ord, "a0 -"))


def check_length(grammar: str) -> None:
    if len(grammar) > MAX_CHARACTERS:
        raise GrammarError(f"it is over {MAX_CHARACTERS:,} characters long; shorten it")


def within_limits(grammar: str, *, takes_empty_loops: bool) -> str:
    """Return a grammar for the same texts that llama.cpp can safely use, or raise GrammarError.

    Only later builds take an empty loop, which repeats a rule that may match nothing.
    """
    if not _doubles(_checked_rules(grammar, takes_empty_loops)):
        return grammar
    rewritten = factored(grammar)
    if _doubles(_checked_rules(rewritten, takes_empty_loops)):
        raise GrammarError(
            "the ways to read a text double with each level of nesting, as two alternatives "
            "enter the same recursive rule; give their common start one rule, or begin them "
            "differently"
        )
    return rewritten


def _checked_rules(grammar: str, takes_empty_loops: bool) -> Rules:
    rules = Rules(grammar)
    _check_chains(rules, takes_empty_loops)
    _Probe(rules).run()
    return rules


def _doubles(rules: Rules) -> bool:
    return doubles_with_nesting(rules, _may_be_empty(rules))


def _may_be_empty(rules: Rules) -> set[str]:
    """Return the names of the rules that can match the empty text."""
    # For each rule, the alternatives that wait for it: their owner, and what they still miss.
    waiting: dict[Symbol, list[tuple[str, set[Symbol]]]] = defaultdict(list)
    todo = []
    for name, alternatives in rules.alternatives.items():
        for alternative in alternatives:
            if not alternative:
                todo.append(name)
            elif all(isinstance(symbol, str) for symbol in alternative):
                missing = set(alternative)
                for symbol in missing:
                    waiting[symbol].append((name, missing))
    found = set()
    while todo:
        empty = todo.pop()
        found.add(empty)
        for name, missing in waiting.pop(empty, ()):
            missing.discard(empty)
            if not missing:
                todo.append(name)
    return found


def _first_rules(rules: Rules, empty: set[str], *, with_last: bool) -> dict[str, list[str]]:
    """Return the rules that each rule can begin with.

    A rule that ends an alternative, after others that may be empty, counts only `with_last`.
    """

    def first_of(alternative: list[Symbol]) -> Iterator[str]:
        for place, symbol in enumerate(alternative, 1):
            if not isinstance(symbol, str):
                return
            if with_last or place == 1 or place < len(alternative):
                yield symbol
            if symbol not in empty:
                return

    firsts = {
        name: [first for alternative in alternatives for first in first_of(alternative)]
        for name, alternatives in rules.alternatives.items()
    }
    return {name: found for name, found in firsts.items() if found}


def _check_chains(rules: Rules, takes_empty_loops: bool) -> None:
    """Refuse left recursion, and chains of rules that are too long or too many."""
    empty = _may_be_empty(rules)
    with suppress(graphlib.CycleError):
        _check_acyclic_chains(_first_rules(rules, empty, with_last=True))
        return
    if takes_empty_loops:
        with suppress(graphlib.CycleError):
            _check_acyclic_chains(_first_rules(rules, empty, with_last=False))
            return
    raise GrammarError("a rule can begin with itself, or repeats what may be empty; rewrite it")


def _check_acyclic_chains(firsts: dict[str, list[str]]) -> None:
    lengths: dict[str, int] = {}
    paths: dict[str, int] = {}
    total = 0
    for name in graphlib.TopologicalSorter(firsts).static_order():
        lengths[name] = 1 + max((lengths[first] for first in firsts.get(name, ())), default=0)
        paths[name] = 1 + sum(paths[first] for first in firsts.get(name, ()))
        total += paths[name]
        if lengths[name] > MAX_CHAIN:
            raise GrammarError(f"over {MAX_CHAIN:,} rules begin with one another; join them")
        if total > MAX_PATHS:
            raise GrammarError(
                f"its rules begin with one another in over {MAX_PATHS:,} ways; "
                "give alternatives with the same start one rule"
            )


class _Probe:
    """Reads texts as llama.cpp would, and always takes the character that most stacks can read.

    Ambiguity cannot be decided in general, so the search has a budget.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._stacks = Stacks(rules)
        self._visited: set[frozenset[int]] = set()
        self._budget = _PROBE_BUDGET

    def run(self) -> None:
        used = self._rules.used_by("root")
        names = [name for name in ("root", *self._rules.written) if name in used]
        for name in names:
            stacks = [self._stacks.push(start, 0) for start in self._stacks.starts_of(name)]
            for _ in range(_PROBE_LENGTH):
                if self._budget < 0:
                    return
                state = frozenset(stacks)
                if state in self._visited:
                    break
                self._visited.add(state)
                stacks = self._read_one(self._expand(state))

    def _expand(self, stacks: Iterable[int]) -> dict[Terminal, set[int]]:
        """Open the rules on top of the stacks, and return what is left after each terminal."""
        after: dict[Terminal, set[int]] = defaultdict(set)
        count = 0
        for stack in stacks:  # llama.cpp shares no work between them
            for symbol, rest in self._stacks.open(stack):
                count += 1
                if isinstance(symbol, Terminal):
                    after[symbol].add(rest)
                if count > MAX_STACKS:
                    raise GrammarError(
                        f"it can read one text in over {MAX_STACKS:,} ways; "
                        "give alternatives with the same start one rule"
                    )
        self._budget -= count
        return after

    def _read_one(self, after: dict[Terminal, set[int]]) -> list[int]:
        """Read the character that leaves the most stacks, and return those stacks."""
        counts = Counter({terminal: len(stacks) for terminal, stacks in after.items()})
        commonest = [terminal for terminal, _ in counts.most_common(_PROBE_CHOICES)]
        characters = [each.ranges[0][0] for each in commonest if each.ranges]
        self._budget -= sum(len(terminal.ranges) for terminal in after)
        choices = (
            [rest for terminal in after if terminal.reads(character) for rest in after[terminal]]
            for character in dict.fromkeys((*characters, *_COMMON_CHARACTERS))
            if character not in _BRACKETS
        )
        return max(choices, key=len)
