"""Finds a grammar whose stacks double with each level of nesting.

That takes a text which enters one recursive rule in two ways, with different symbols left to read
after it. llama.cpp then keeps both stacks, and the same text inside that rule doubles each again.
A long chain of rules that each do so with the next has the same effect, with no recursion.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain

from fixserve_patches.shared.grammar.cycles import components_of
from fixserve_patches.shared.grammar.rules import Alternative, Rules, Terminal
from fixserve_patches.shared.grammar.stacks import Stacks

# Ambiguity cannot be decided in general, so the search ends after this many steps.
MAX_STEPS = 400_000
MAX_MULTIPLE = 10_000

State = frozenset[int]


def doubles_with_nesting(rules: Rules, empty: set[str]) -> bool:
    """Return whether such a text was found. `empty` are the rules that may match nothing."""
    bodies = {name: rules.alternatives.get(name, []) for name in sorted(rules.used_by("root"))}
    edges = {
        name: [symbol for each in body for symbol in each if isinstance(symbol, str)]
        for name, body in bodies.items()
    }
    cycles = components_of(edges)
    # A cycle nests if one of its rules has more to read after another. Otherwise it is a loop.
    nesting = {
        cycles[name]
        for name, body in bodies.items()
        for alternative in body
        for symbol in alternative[:-1]
        if isinstance(symbol, str) and cycles[symbol] == cycles[name]
    }
    recursive = {name: cycle for name, cycle in cycles.items() if cycle in nesting}
    if _Search(rules, empty, recursive).doubles_in_a_cycle():
        return True
    search = _Search(rules, empty, recursive)
    multiples: dict[str, int] = defaultdict(lambda: 1)
    for name in reversed(cycles):
        multiples[name] = max((multiples[inner] for inner in edges[name]), default=1)
        with_rules = [each for each in bodies[name] if _names_a_rule(each)]
        if len(with_rules) > 1 and name not in recursive:
            multiples[name] = search.multiple_of(name, multiples)
        if multiples[name] > MAX_MULTIPLE:
            return True
    return False


def _names_a_rule(alternative: Alternative) -> bool:
    return any(isinstance(symbol, str) for symbol in alternative)


class _Search:
    """Reads all texts from a choice in a grammar, the shortest first.

    `cycles` has the cycle of each rule that can stand inside itself. A loop is not such a rule.
    """

    def __init__(self, rules: Rules, empty: set[str], cycles: dict[str, str]) -> None:
        self._empty = empty
        self._cycles = cycles
        self._stacks = Stacks(rules)
        self._visited: set[tuple[str, frozenset[tuple[int, ...]]]] = set()
        self._steps = 0

    def doubles_in_a_cycle(self) -> bool:
        """Return whether a text enters a recursive rule in two ways, from its own cycle."""
        todo = deque(self._beginnings())
        while todo and self._steps < MAX_STEPS:
            cycle, state = todo.popleft()
            if not self._is_new(cycle, state):
                continue
            entered, after = self._expand(state)
            for name, rests in entered.items():
                if self._cycles.get(name) == cycle and self._differ(rests):
                    return True
            todo += ((cycle, each) for each in self._next_states(after))
        return False

    def multiple_of(self, name: str, multiples: dict[str, int]) -> int:
        """Return how many stacks a rule can make of one. `multiples` has that for inner rules."""
        of_inner_rules = multiples[name]
        most = of_inner_rules
        todo = deque([self._start_of(name)])
        while todo and self._steps < MAX_STEPS:
            state = todo.popleft()
            if not self._is_new(name, state):
                continue
            entered, after = self._expand(state)
            shared = {inner: len(rests) for inner, rests in entered.items() if self._differ(rests)}
            most = max([most, *(count * multiples[inner] for inner, count in shared.items())])
            # Once the worst inner rule is entered twice, the rest of the text is that rule's own.
            if not any(multiples[inner] == of_inner_rules > 1 for inner in shared):
                todo += filter(self._is_undecided, self._next_states(after))
        return most

    def _start_of(self, name: str) -> State:
        return frozenset(self._stacks.push(start, 0) for start in self._stacks.starts_of(name))

    def _is_new(self, scope: str, state: State) -> bool:
        key = (scope, frozenset(map(self._top_of, state)))
        is_new = key not in self._visited
        self._visited.add(key)
        return is_new

    def _is_undecided(self, state: State) -> bool:
        """Return whether the stacks are still in different alternatives of the first rule."""
        bottoms = set()
        for stack in state:
            while below := self._stacks.frames[stack][1]:
                self._steps += 1
                stack = below
            bottoms.add(stack)
        return len(bottoms) > 1

    def _beginnings(self) -> Iterator[tuple[str, State]]:
        """Yield the states to search from: each recursive rule, and each place with a rule."""
        stacks = self._stacks
        for name, cycle in self._cycles.items():
            yield cycle, self._start_of(name)
            for place in range(stacks.starts_of(name)[0], len(stacks.symbols)):
                if isinstance(stacks.symbols[place], str):
                    yield cycle, frozenset([stacks.push(place, 0)])

    def _top_of(self, stack: int) -> tuple[int, ...]:
        """Return the places down to the first in a recursive rule, so that the search can end."""
        places = []
        while stack:
            place, stack = self._stacks.frames[stack]
            places.append(place)
            if self._stacks.owners[place] in self._cycles:
                break
        self._steps += len(places)
        return tuple(places)

    def _expand(self, state: State) -> tuple[dict[str, set[int]], dict[Terminal, set[int]]]:
        """Return what is left after each rule that is entered, and after each terminal."""
        entered: dict[str, set[int]] = defaultdict(set)
        after: dict[Terminal, set[int]] = defaultdict(set)
        opened = chain.from_iterable(self._stacks.open(stack) for stack in state)
        for symbol, rest in opened:
            self._steps += 1
            if self._steps > MAX_STEPS:
                break
            if isinstance(symbol, Terminal):
                after[symbol].add(rest)
            elif symbol is not None:
                entered[symbol].add(rest)
        return entered, after

    def _differ(self, rests: set[int]) -> bool:
        """Return whether the stacks differ by more than optional endings on top of one another.

        Sums such as `sum ::= term ("+" sum)*` leave those, and add only one for each term.
        """
        deepest = max(rests)  # a stack is numbered after the one below it
        others = rests - {deepest}
        while others and deepest:
            place, deepest = self._stacks.frames[deepest]
            while (symbol := self._stacks.symbols[place]) is not None:
                if symbol not in self._empty:
                    return True
                place += 1
            others.discard(deepest)
        return bool(others)

    def _next_states(self, after: dict[Terminal, set[int]]) -> Iterator[State]:
        """Yield the state after each character that the terminals can tell from the others."""
        ranges = [each for terminal in after for each in terminal.ranges]
        characters = {1} | {edge for low, high in ranges for edge in (low, high + 1)}
        for character in sorted(characters):
            self._steps += len(ranges) // 4
            if self._steps > MAX_STEPS:
                return
            matching = [rests for terminal, rests in after.items() if terminal.reads(character)]
            state = frozenset(chain.from_iterable(matching))
            # One stack of one frame leads only to a choice from which the search begins anyway.
            if len(state) > 1 or any(self._stacks.frames[stack][1] for stack in state):
                yield state
