"""Learns which of a template's variables control thinking, by rendering a short chat with each."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from fixserve import RequestError
from fixserve.protocol.paths import Body
from fixserve_patches.shared.thinking.options import ThinkingOptions

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
# These efforts become so many tokens under a template that has no level as low.
BUDGET_OF = {"minimal": 512, "low": 2048}
QUESTION: list[Body] = [{"role": "user", "content": "Hello"}]

# Takes the template's variables, and gives the prompt of `QUESTION`, or None if that is refused.
RenderWith = Callable[[Body], str | None]

# The servers' own parsers follow this variable too, whether or not the template reads it.
_USUAL_SWITCH = "enable_thinking"
# These are tried even if the source lacks them. Some templates are written in Python.
_USUAL_NAMES = (_USUAL_SWITCH, "thinking", "reasoning_effort")
_NAME = re.compile(r"\b\w*(?:think|reason|effort)\w*\b")
_QUOTED_WORD = re.compile(r"""(?<=['"])[a-z_]+(?=['"])""")
_OF_A_LEVEL = re.compile("effort|strength|level")
_NEGATED = re.compile("disable|skip|^no_?")
_SWITCH_WORDS = (("enabled", "disabled"), ("on", "off"))
_LEVELS_FOR_OFF = ("none", "no_think", "off")
# A template that prints any level does not say which its model knows. All know these.
_USUAL_LEVELS = ("low", "medium", "high")
_NO_LEVEL = "probelevel"
_OTHER_NAMES = {"ultra": "max"}


class Thinking(NamedTuple):
    """The `variables` for a request's template, and the tokens after which its thought ends."""

    variables: Body
    budget: int | None


@dataclass(frozen=True)
class ThinkingControls:
    """The variables with which one template is told whether and how hard to think.

    `on` and `off` are empty if it has no switch. `levels` are the `EFFORTS` that its variable
    `level_name` takes, and `words` are all that it quotes, which may be further levels.
    """

    on: Body = field(default_factory=dict)
    off: Body = field(default_factory=dict)
    is_on_by_default: bool = False
    level_name: str = ""
    levels: Sequence[str] = ()
    budget_name: str = ""
    words: frozenset[str] = frozenset()

    def apply(self, options: ThinkingOptions, own_variables: Body) -> Thinking:
        """Return how to serve a request with these options. Its `own_variables` have priority."""
        variables, budget = self._turned_off() if options.is_on is False else self._within(options)
        return Thinking({**variables, **own_variables}, budget)

    def nearest_level(self, effort: str) -> str:
        """Return the level that is nearest to one of `EFFORTS`, or the higher of two as near."""
        rank = EFFORTS.index(effort)
        return min(reversed(self.levels), key=lambda level: abs(EFFORTS.index(level) - rank))

    def _turned_off(self) -> Thinking:
        if self.off:
            return Thinking({_USUAL_SWITCH: False, **self.off}, None)
        lowest = {self.level_name: self.levels[0]} if self.levels else {}
        return Thinking({_USUAL_SWITCH: False, **lowest}, 0)

    def _within(self, options: ThinkingOptions) -> Thinking:
        variables = {_USUAL_SWITCH: True, **self.on} if options.is_on else {}
        budget = options.budget
        if options.effort is not None:
            effort = _OTHER_NAMES.get(options.effort, options.effort)
            variables |= self._level_for(effort)
            if budget is None and not set(self.levels) & set(BUDGET_OF):
                budget = BUDGET_OF.get(effort)
        if self.budget_name and budget is not None:
            variables[self.budget_name] = budget
        return Thinking(variables, budget)

    def _level_for(self, effort: str) -> Body:
        if effort in EFFORTS:
            return {self.level_name: self.nearest_level(effort)} if self.levels else {}
        if self.levels and effort in self.words:
            return {self.level_name: effort}
        message = f"reasoning_effort must be one of none, {', '.join(EFFORTS)}."
        raise RequestError("reasoning_effort", message)


def learn_controls(render_with: RenderWith, source: str) -> ThinkingControls:
    """Return the controls of the template with this `source`."""
    return _Learner(render_with, source).controls()


class _Learner:
    """Tries each variable whose name has to do with thinking, and keeps those that have effect."""

    def __init__(self, render_with: RenderWith, source: str) -> None:
        self._render_pairs = cache(lambda *pairs: render_with(dict(pairs)))
        self._names = list(dict.fromkeys([*_USUAL_NAMES, *_NAME.findall(source)]))
        self._words = frozenset(_QUOTED_WORD.findall(source))

    def controls(self) -> ThinkingControls:
        on, off = next(self._switches(), ({}, {}))
        is_on_by_default = bool(on) and not self._differ(on, {})
        controls = ThinkingControls(on, off, is_on_by_default, words=self._words)
        for name in filter(_OF_A_LEVEL.search, self._names):
            if levels := self._levels(name, on):
                controls = replace(controls, level_name=name, levels=levels)
                break
        for name in self._names:
            if "budget" in name and self._differ({name: 0}, {name: -1}):
                controls = replace(controls, budget_name=name, off=off or {name: 0})
                break
        return controls if controls.off else self._with_a_level_for_off(controls)

    def _render(self, variables: Body) -> str | None:
        return self._render_pairs(*variables.items())

    def _differ(self, one: Body, other: Body) -> bool:
        """Return whether the template takes both, and does more with them than print a boolean."""
        first = self._render(one)
        second = self._render(other)
        if first is None or second is None:
            return False
        return _without_booleans(first) != _without_booleans(second)

    def _switches(self) -> Iterator[tuple[Body, Body]]:
        """Yield the variables for on and for off, for each switch."""
        in_words = [pair for pair in _SWITCH_WORDS if self._words.issuperset(pair)]
        for name in self._names:
            if _OF_A_LEVEL.search(name) or "budget" in name:
                continue
            booleans = (False, True) if _NEGATED.search(name) else (True, False)
            for on, off in (*in_words, booleans):
                if self._differ({name: on}, {name: off}) and not self._only_prints(name):
                    yield {name: on}, {name: off}

    def _only_prints(self, name: str) -> bool:
        """Return whether a variable is a text that the template prints, such as a tag."""
        return _NO_LEVEL in (self._render({name: _NO_LEVEL}) or "")

    def _levels(self, name: str, on: Body) -> list[str]:
        """Return the efforts that a variable takes, or none if it has no effect."""
        if len({self._render({**on, name: effort}) for effort in ("low", "high", "max")}) == 1:
            return []
        prompts = {effort: self._render({**on, name: effort}) for effort in EFFORTS}
        for_any_other = self._render({**on, name: _NO_LEVEL})
        known = self._words.intersection(EFFORTS)
        if for_any_other is None:  # it refuses what it does not know
            known = frozenset(EFFORTS)
        elif _NO_LEVEL in for_any_other:
            known = known.union(_USUAL_LEVELS)
        elif for_any_other not in (prompts[effort] for effort in known):
            known |= {"medium"}  # its usual level has no name
        return [effort for effort in EFFORTS if effort in known and prompts[effort] is not None]

    def _with_a_level_for_off(self, controls: ThinkingControls) -> ThinkingControls:
        """Return the controls with a switch, if one of the template's levels means no thinking."""
        if not controls.levels:
            return controls
        name = controls.level_name
        for word in _LEVELS_FOR_OFF:
            off = {name: word}
            if word in self._words and self._differ(off, {name: controls.levels[0]}):
                is_off_by_default = not self._differ(off, {})
                on = {name: controls.nearest_level("medium")} if is_off_by_default else {}
                return replace(controls, on=on, off=off)
        return controls


def _without_booleans(prompt: str) -> str:
    return re.sub("(?i)true|false", "", prompt)
