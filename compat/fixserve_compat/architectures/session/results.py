"""Holds what a session measured on each side, and the figures that follow from it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

FIRST_TURN = "first turn"


@dataclass(frozen=True)
class Turn:
    """One request. A count is None where the server does not tell it, or the request failed.

    `generating_seconds` lie between its first token and its last.
    """

    name: str
    prompt_tokens: int | None = None
    computed_tokens: int | None = None
    reused_tokens: int | None = None
    generated_tokens: int | None = None
    first_token_seconds: float | None = None
    generating_seconds: float | None = None
    error: str = ""

    @property
    def prompt_speed(self) -> float | None:
        """Tokens a second, over the whole wait for the first token."""
        tokens = self.prompt_tokens if self.computed_tokens is None else self.computed_tokens
        return tokens / self.first_token_seconds if tokens and self.first_token_seconds else None


@dataclass
class Side:
    """The session on one server. `error` says why it ended early."""

    turns: list[Turn] = field(default_factory=list)
    peak_memory_bytes: int | None = None
    error: str = ""

    def turn(self, name: str) -> Turn:
        """Return the turn of that name, which is empty if the session did not get that far."""
        return next((turn for turn in self.turns if turn.name == name), Turn(name))


def generation_speed(turns: list[Turn]) -> float | None:
    """Return the tokens a second after each reply's first."""
    timed = [turn for turn in turns if turn.generated_tokens and turn.generating_seconds]
    tokens = sum((turn.generated_tokens or 0) - 1 for turn in timed)
    return tokens / sum(turn.generating_seconds or 0 for turn in timed) if tokens else None


class Figure(NamedTuple):
    """One measure of both sides."""

    name: str
    unit: str
    bare: float | None
    patched: float | None

    @property
    def ratio(self) -> float | None:
        """The figure under fixserve, divided by the bare one."""
        return self.patched / self.bare if self.bare and self.patched is not None else None


@dataclass
class Session:
    """Both sides. `memory_measure` says what the peaks count on this system."""

    machine: str
    device: str
    memory_measure: str
    bare: Side = field(default_factory=Side)
    patched: Side = field(default_factory=Side)

    @property
    def turn_names(self) -> list[str]:
        return list(dict.fromkeys(turn.name for turn in (*self.bare.turns, *self.patched.turns)))

    @property
    def figures(self) -> list[Figure]:
        sides = (self.bare, self.patched)
        found = [
            Figure("prompt speed", "tokens/s", *(s.turn(FIRST_TURN).prompt_speed for s in sides)),
            Figure("generation speed", "tokens/s", *(generation_speed(s.turns) for s in sides)),
        ]
        for name in self.turn_names:
            seconds = (side.turn(name).first_token_seconds for side in sides)
            found.append(Figure(f"{name}: time to first token", "s", *seconds))
            tokens = (side.turn(name).computed_tokens for side in sides)
            found.append(Figure(f"{name}: computed", "tokens", *tokens))
            tokens = (side.turn(name).reused_tokens for side in sides)
            found.append(Figure(f"{name}: reused", "tokens", *tokens))
        return [*found, Figure("peak memory", "bytes", *(s.peak_memory_bytes for s in sides))]

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Session":
        def side(fields: dict[str, Any]) -> Side:
            turns = [Turn(**turn) for turn in fields["turns"]]
            return Side(turns, fields["peak_memory_bytes"], fields["error"])

        about = (saved["machine"], saved["device"], saved["memory_measure"])
        return cls(*about, side(saved["bare"]), side(saved["patched"]))
