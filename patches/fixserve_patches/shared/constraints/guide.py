"""Computes which tokens may come next in a constrained reply."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from fixserve import ApiError
from fixserve_patches.shared.constraints.plan import Plan
from fixserve_patches.shared.constraints.relaxing import llguidance

# So much of the reply's end is searched for a trigger. No trigger is this long.
_TAIL_BYTES = 400


@dataclass
class _Matching:
    """A grammar's matcher, which has consumed `depth` of the reply's tokens."""

    matcher: Any
    depth: int = 0


@dataclass(frozen=True)
class _State:
    """Says where the reply stands after one token.

    `matching` is the grammar in force, which had consumed `depth` tokens by then. With none,
    `tail` is the end of the text so far. `is_over` is true after the end of the reply, where a
    server may still ask for one more mask.
    """

    matching: _Matching | None = None
    depth: int = 0
    tail: bytes = b""
    is_reasoning: bool = False
    is_over: bool = False


def _check_matcher(matcher: Any) -> None:
    if matcher.is_error():
        message = "The schema is too complex to enforce. Simplify its patterns and unions."
        raise ApiError(message, status=400, code="invalid_grammar")


class Guide:
    """Follows one reply token by token, and gives the mask for the next.

    It can roll back, since a draft model's tokens may be rejected.
    """

    def __init__(self, vocabulary: Any, plan: Plan) -> None:
        self._vocabulary = vocabulary
        self._plan = plan
        self._end_tokens = set(vocabulary.eos_tokens)
        self._triggers = {
            re.compile(pattern.encode()): grammar for pattern, grammar in plan.triggers.items()
        }
        self._free_mask = _mask_without(plan.banned, vocabulary.vocab_size) if plan.banned else None
        matching = self._start(plan.grammar) if plan.grammar else None
        if matching is not None:
            _check_matcher(matching.matcher)  # here it fails one request, and later a whole batch
        self._states = [_State(matching, is_reasoning=plan.is_reasoning)]
        self.tokens: list[int] = []

    @property
    def is_constant(self) -> bool:
        """Return whether its mask is the same whatever the reply has said."""
        return not (self._plan.grammar or self._triggers)

    def mask(self) -> bytes | None:
        """Return a bit for each token that is allowed next, or None if all are."""
        state = self._states[-1]
        if state.matching is None or state.is_over:
            return self._free_mask
        mask: bytes = state.matching.matcher.compute_bitmask()
        _check_matcher(state.matching.matcher)
        return mask

    def accept(self, token: int) -> None:
        """Add the token that was sampled."""
        state = self._states[-1]
        if state.is_over or token in self._end_tokens or token >= self._vocabulary.vocab_size:
            state = replace(state, is_over=True)
        elif state.matching:
            state = self._consume(state.matching, token)
        elif self._triggers:
            state = self._search_for_trigger(state, self._vocabulary.decode_bytes([token]))
        self._states.append(state)
        self.tokens.append(token)

    def keep(self, count: int) -> None:
        """Roll back to the first `count` tokens."""
        del self.tokens[count:]
        del self._states[count + 1 :]
        state = self._states[-1]
        matching = state.matching
        if matching and matching.depth > state.depth:
            matching.matcher.rollback(matching.depth - state.depth)
            matching.depth = state.depth

    def _start(self, grammar: str) -> _Matching:
        return _Matching(llguidance.LLMatcher(self._vocabulary, grammar, log_level=0))

    def _consume(self, matching: _Matching, token: int) -> _State:
        consumed = matching.matcher.try_consume_tokens([token])
        matching.depth += consumed
        if not self._plan.grammar and matching.matcher.is_stopped():
            return _State()  # a triggered grammar is complete, so the model writes freely again
        return _State(matching, matching.depth, is_over=not consumed)

    def _search_for_trigger(self, state: _State, new: bytes) -> _State:
        """Return the state after more free text, which may turn reasoning or a grammar on."""
        tail = state.tail[-_TAIL_BYTES:] + new
        if self._plan.thinking:
            opening, closing = self._plan.thinking
            awaited = closing if state.is_reasoning else opening
            _, found, rest = tail.partition(awaited.encode())
            if found:
                return _State(tail=rest, is_reasoning=not state.is_reasoning)
        if not state.is_reasoning:
            for trigger, grammar in self._triggers.items():
                if head := trigger.search(tail):
                    return self._start_triggered(grammar, tail[head.end() :])
        return replace(state, tail=tail)

    def _start_triggered(self, grammar: str, written: bytes) -> _State:
        """Start a grammar, with what the last token has `written` beyond the trigger."""
        matching = self._start(grammar)
        tokens = self._vocabulary.tokenize_bytes(written, parse_special=True)
        # If those do not fit, the check of the whole call will find it.
        fits = matching.matcher.try_consume_tokens(tokens) == len(tokens)
        return _State(matching) if fits and not matching.matcher.is_stopped() else _State()


def _mask_without(banned: Iterable[int], vocabulary_size: int) -> bytes:
    """Return a mask that allows all other tokens. Like llguidance's, it is whole 32-bit words."""
    words = (vocabulary_size + 31) // 32
    all_bits = (1 << 32 * words) - 1
    banned_bits = sum(1 << token for token in set(banned))
    return (all_bits - banned_bits).to_bytes(4 * words, "little")
