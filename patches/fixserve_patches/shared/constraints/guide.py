"""Says which tokens may come next in one reply."""

import re
from dataclasses import dataclass, replace
from typing import Any

from fixserve import ApiError
from fixserve_patches.shared.constraints.plan import Plan
from fixserve_patches.shared.constraints.relaxing import llguidance

# More than a trigger has.
_TAIL_BYTES = 400


@dataclass
class _Run:
    """A grammar at work, which has taken `depth` of the reply's tokens."""

    matcher: Any
    depth: int = 0


@dataclass(frozen=True)
class _State:
    """`is_over` after the end of the reply, where a server may still ask once more."""

    run: _Run | None = None
    depth: int = 0
    tail: bytes = b""
    is_reasoning: bool = False
    is_over: bool = False


def _check(matcher: Any) -> None:
    if matcher.is_error():
        message = "The schema is too complex to enforce. Simplify its patterns and unions."
        raise ApiError(message, status=400, code="invalid_grammar")


class Guide:
    """It can go back, since a draft's tokens may be rejected."""

    def __init__(self, vocabulary: Any, plan: Plan) -> None:
        self._vocabulary = vocabulary
        self._plan = plan
        self._ends = set(vocabulary.eos_tokens)
        self._triggers = {re.compile(p.encode()): grammar for p, grammar in plan.triggers.items()}
        self._unbanned: bytes | None = None
        if plan.banned:
            size = -(-vocabulary.vocab_size // 32) * 4
            bits = 2 ** (8 * size) - 1 - sum(1 << token for token in set(plan.banned))
            self._unbanned = bits.to_bytes(size, "little")
        run = self._run(plan.grammar) if plan.grammar else None
        if run is not None:
            _check(run.matcher)  # here it fails one request, and later a whole batch
        self._states = [_State(run, is_reasoning=plan.is_reasoning)]
        self.tokens: list[int] = []

    @property
    def is_constant(self) -> bool:
        """Whether its mask is the same whatever the reply has said."""
        return not (self._plan.grammar or self._triggers)

    def mask(self) -> bytes | None:
        """A bit for each token that is allowed, or None if all are."""
        if (state := self._states[-1]).run is None or state.is_over:
            return self._unbanned
        mask: bytes = state.run.matcher.compute_bitmask()
        _check(state.run.matcher)
        return mask

    def accept(self, token: int) -> None:
        state = self._states[-1]
        if state.is_over or token in self._ends or token >= self._vocabulary.vocab_size:
            state = replace(state, is_over=True)
        elif run := state.run:
            taken = run.matcher.try_consume_tokens([token])
            run.depth += taken
            is_done = not self._plan.grammar and run.matcher.is_stopped()
            state = _State() if is_done else _State(run, run.depth, is_over=not taken)
        elif self._triggers:
            state = self._watch(state, self._vocabulary.decode_bytes([token]))
        self._states.append(state)
        self.tokens.append(token)

    def keep(self, count: int) -> None:
        """Forgets all tokens after so many."""
        del self.tokens[count:], self._states[count + 1 :]
        if (run := (state := self._states[-1]).run) and run.depth > state.depth:
            run.matcher.rollback(run.depth - state.depth)
            run.depth = state.depth

    def _run(self, grammar: str) -> _Run:
        return _Run(llguidance.LLMatcher(self._vocabulary, grammar, log_level=0))

    def _watch(self, state: _State, new: bytes) -> _State:
        tail = state.tail[-_TAIL_BYTES:] + new
        if thinking := self._plan.thinking:
            _, found, rest = tail.partition(thinking[state.is_reasoning].encode())
            if found:
                return _State(tail=rest, is_reasoning=not state.is_reasoning)
        for trigger, grammar in () if state.is_reasoning else self._triggers.items():
            if head := trigger.search(tail):
                run = self._run(grammar)
                beyond = self._vocabulary.tokenize_bytes(tail[head.end() :], parse_special=True)
                # If the token has gone on wrongly, the check of the whole call will tell.
                is_on = run.matcher.try_consume_tokens(beyond) == len(beyond)
                return _State(run if is_on and not run.matcher.is_stopped() else None)
        return replace(state, tail=tail)
