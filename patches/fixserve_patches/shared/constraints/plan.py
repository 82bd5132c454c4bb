"""Decides which grammars hold for a reply, and from where."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fixserve import record, refusal
from fixserve_patches.shared.constraints.calls import SPELLINGS, USUAL, Spelling, after_head
from fixserve_patches.shared.constraints.lark import SPACE, Lark, special_token
from fixserve_patches.shared.constraints.relaxing import SchemaError, problem_in, relaxed
from fixserve_patches.shared.tool_calls.frames import FRAMES
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import ToolOptions

_ANALYSIS = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")


@dataclass(frozen=True)
class Plan:
    """A `grammar` holds for the whole reply. Without one, the model writes as it likes.

    Then it never writes a `banned` token, and once it has written one of the `triggers` outside
    its reasoning, that one's grammar holds until it is complete.
    """

    grammar: str = ""
    triggers: dict[str, str] = field(default_factory=dict)
    banned: tuple[int, ...] = ()
    thinking: tuple[str, str] | None = None
    is_reasoning: bool = False


@dataclass(frozen=True)
class OutputConstraints:
    """`schema` is that of the reply's text. It is false if nothing has to be enforced."""

    tool_options: ToolOptions
    schema: Any = None

    def __bool__(self) -> bool:
        tool_options = self.tool_options
        return (
            self.schema is not None
            or tool_options.requires
            or tool_options.forbids
            or bool(tool_options.strict)
        )


def check_choice(fix_id: str, tool_options: ToolOptions) -> None:
    if tool_options.named is not None and tool_options.named not in tool_options.tools:
        raise refusal(fix_id, "tool_choice", "tool_choice must name a function among the tools.")


@dataclass(frozen=True)
class Planner:
    fix_id: str
    vocabulary: Any
    markup: Markup
    constraints: OutputConstraints

    @property
    def _spelling(self) -> Spelling:
        return SPELLINGS.get(self.markup.family or "", USUAL)

    def plan(self, prompt_end: str) -> Plan:
        tool_options, is_reasoning = (
            self.constraints.tool_options,
            self.markup.is_reasoning_after(prompt_end),
        )
        check_choice(self.fix_id, tool_options)
        if tool_options.requires or self.constraints.schema is not None:
            return Plan(self._checked(self._whole(prompt_end)))
        if tool_options.forbids:
            openings = [*FRAMES, *([self.markup.syntax.opening] if self.markup.syntax else [])]
            tokens = (special_token(self.vocabulary, opening) for opening in openings)
            return Plan(banned=tuple(token for token in tokens if token is not None))
        return Plan("", dict(self._triggers()), (), self.markup.thinking, is_reasoning)

    def _checked(self, grammar: str) -> str:
        if problem := problem_in(grammar, self.vocabulary):
            param = "tools" if self.constraints.tool_options.tools else "response_format"
            message = f"The {param} cannot be enforced: {problem}. Simplify the schema."
            raise refusal(self.fix_id, param, message, code="invalid_grammar")
        return grammar

    def _triggers(self) -> Iterator[tuple[str, str]]:
        for name in sorted(self.constraints.tool_options.strict):
            lark, head = Lark(self.vocabulary), self._spelling.head_for(name)
            pattern = r"\s*".join(map(re.escape, head.split()))
            # One name may be the start of another.
            pattern += r"(?=[^\w.:/-])" if self._spelling.head.endswith("NAME") else ""
            yield pattern, lark.text(self._after_head(lark, name))

    def _whole(self, prompt_end: str) -> str:
        lark, tool_options, choices = Lark(self.vocabulary), self.constraints.tool_options, []
        if not tool_options.requires:
            final = "<|channel|>final<|message|>" if self.markup.has_channels else ""
            choices.append(f"{lark.markup(final)} {lark.json(self._reply_schema())}")
        if names := [tool_options.named] if tool_options.named else [*tool_options.tools]:
            heads = ((lark.markup(self._spelling.head_for(name)), name) for name in names)
            call = " | ".join(f"{head} {self._after_head(lark, name)}" for head, name in heads)
            repeats = self._spelling.repeats and not (tool_options.single or tool_options.named)
            choices.append(f"(({call}) {SPACE})+" if repeats else call)
        return lark.text(f"{self._thinking(lark, prompt_end)} ({' | '.join(choices)})")

    def _thinking(self, lark: Lark, prompt_end: str) -> str:
        thinking = _ANALYSIS if self.markup.has_channels else self.markup.thinking
        if thinking is None or prompt_end.rstrip().endswith(thinking[1]):
            return ""
        rest = f"{lark.through(thinking[1])} {SPACE}"
        is_open = self.markup.is_reasoning_after(prompt_end)
        return rest if is_open else f"({lark.markup(thinking[0])} {rest})?"

    def _reply_schema(self) -> Any:
        try:
            return self._relaxed(self.constraints.schema)
        except SchemaError as error:
            message = f"The schema of response_format cannot be used: {error}. Simplify it."
            raise refusal(self.fix_id, "response_format", message, code="invalid_grammar") from None

    def _after_head(self, lark: Lark, name: str) -> str:
        tool_options = self.constraints.tool_options
        try:
            schema = self._relaxed({**tool_options.tools[name], "type": "object"})
        except SchemaError:
            record(self.fix_id, "repaired", "relaxed a tool's schema to any object")
            schema = {"type": "object", "minProperties": 0}
        return after_head(lark, self._spelling, schema, is_strict=name in tool_options.strict)

    def _relaxed(self, schema: Any) -> Any:
        if (found := relaxed(schema)).is_looser:
            record(self.fix_id, "repaired", "relaxed a schema")
        return found.schema
