"""Keeps the stacks of a GBNF grammar as llama.cpp does: one for each way to read the text."""

from collections.abc import Iterator

from fixserve_patches.shared.grammar.rules import Rules, Symbol


class Stacks:
    """Holds the stacks of one grammar. A stack is a number, and the empty one is 0.

    `frames` has the place of each stack's next symbol, and the stack below it. `symbols` has the
    symbol at each place, with None after each alternative, and `owners` the rule that it is in.
    """

    def __init__(self, rules: Rules) -> None:
        self.symbols: list[Symbol | None] = [None]
        self.owners = [""]
        self.frames = [(0, 0)]
        self._rules = rules
        self._starts: dict[str, list[int]] = {}
        self._numbers: dict[tuple[int, int], int] = {}

    def starts_of(self, name: str) -> list[int]:
        """Return the place at which each alternative of a rule begins."""
        if name not in self._starts:
            self._starts[name] = []
            for alternative in self._rules.alternatives.get(name, ()):
                self._starts[name].append(len(self.symbols))
                self.symbols += (*alternative, None)
                self.owners += [name] * (len(alternative) + 1)
        return self._starts[name]

    def push(self, place: int, below: int) -> int:
        """Return the stack with `place` on top of `below`, or `below` after an alternative."""
        if self.symbols[place] is None:
            return below
        frame = (place, below)
        if frame not in self._numbers:
            self._numbers[frame] = len(self.frames)
            self.frames.append(frame)
        return self._numbers[frame]

    def open(self, first: int) -> Iterator[tuple[Symbol | None, int]]:
        """Yield each stack that one leads to without reading, as its top symbol and the rest.

        The symbol is None for a stack that is empty, or was yielded before.
        """
        todo = [first]
        seen = {0}
        while todo:
            stack = todo.pop()
            if stack in seen:
                yield None, stack
                continue
            seen.add(stack)
            place, below = self.frames[stack]
            symbol = self.symbols[place]
            rest = self.push(place + 1, below)
            if isinstance(symbol, str):
                todo += (self.push(start, rest) for start in self.starts_of(symbol))
            yield symbol, rest
