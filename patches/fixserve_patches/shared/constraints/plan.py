"""Decides which grammars hold for a reply, and from where."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fixserve import record, refusal
from fixserve_patches.shared.constraints.calls import SPELLINGS, USUAL, Spelling, after_head
from fixserve_patches.shared.constraints.lark import SPACE, Lark, special_token
from fixserve_patches.shared.constraints.relaxing import SchemaError, problem_in, relaxed
from fixserve_patches.shared.tool_calls.channels import ANALYSIS, END, FINAL, NEXT_MESSAGE
from fixserve_patches.shared.tool_calls.frames import FRAMES
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import ToolOptions

# These open and close gpt-oss's reasoning.
_ANALYSIS = (ANALYSIS, END + NEXT_MESSAGE)


@dataclass(frozen=True)
class Plan:
    """The constraints on one reply. A `grammar` holds for all of it.

    Without one the model writes freely, except that it never writes a `banned` token. Once its
    text outside the reasoning matches one of the `triggers`, that trigger's grammar holds until it
    is complete.
    """

    grammar: str = ""
    triggers: dict[str, str] = field(default_factory=dict)
    banned: tuple[int, ...] = ()
    thinking: tuple[str, str] | None = None
    is_reasoning: bool = False


@dataclass(frozen=True)
class OutputConstraints:
    """Holds what a request asks of its reply. It is falsy if nothing has to be enforced.

    `schema` is that of the reply's text.
    """

    tool_options: ToolOptions
    schema: Any = None

    def __bool__(self) -> bool:
        options = self.tool_options
        return (
            self.schema is not None or options.requires or options.forbids or bool(options.strict)
        )


def check_choice(fix_id: str, tool_options: ToolOptions) -> None:
    """Refuse a `tool_choice` that names a function which the request does not offer."""
    if tool_options.named is not None and tool_options.named not in tool_options.tools:
        raise refusal(fix_id, "tool_choice", "tool_choice must name a function among the tools.")


@dataclass(frozen=True)
class Planner:
    """Makes the plan of a request, for one model's vocabulary and markup."""

    fix_id: str
    vocabulary: Any
    markup: Markup
    constraints: OutputConstraints

    @property
    def _spelling(self) -> Spelling:
        return SPELLINGS.get(self.markup.family or "", USUAL)

    def plan(self, prompt_end: str) -> Plan:
        """Return the plan for a reply that follows a prompt with this ending."""
        tool_options = self.constraints.tool_options
        check_choice(self.fix_id, tool_options)
        if tool_options.requires or self.constraints.schema is not None:
            return Plan(grammar=self._checked(self._whole_reply(prompt_end)))
        if tool_options.forbids:
            return Plan(banned=self._tokens_that_open_a_call())
        return Plan(
            triggers=dict(self._triggers()),
            thinking=self.markup.thinking_after(prompt_end),
            is_reasoning=self.markup.is_reasoning_after(prompt_end),
        )

    def _tokens_that_open_a_call(self) -> tuple[int, ...]:
        openings = [*FRAMES, *self.markup.openings_of_calls]
        tokens = (special_token(self.vocabulary, opening) for opening in openings)
        return tuple(token for token in tokens if token is not None)

    def _checked(self, grammar: str) -> str:
        if problem := problem_in(grammar, self.vocabulary):
            param = "tools" if self.constraints.tool_options.tools else "response_format"
            message = f"The {param} cannot be enforced: {problem}. Simplify the schema."
            raise refusal(self.fix_id, param, message, code="invalid_grammar")
        return grammar

    def _triggers(self) -> Iterator[tuple[str, str]]:
        """Yield, for each strict tool, the pattern of a call's head and the grammar of the rest."""
        for name in sorted(self.constraints.tool_options.strict):
            head = self._spelling.head_for(name)
            pattern = r"\s*".join(map(re.escape, head.split()))
            if self._spelling.head.endswith("NAME"):  # one name may be the start of another
                pattern += r"(?=[^\w.:/-])"
            lark = Lark(self.vocabulary)
            yield pattern, lark.text(self._after_head(lark, name))

    def _whole_reply(self, prompt_end: str) -> str:
        """Return the grammar of a reply: any reasoning, and then its JSON or its tool calls."""
        tool_options = self.constraints.tool_options
        lark = Lark(self.vocabulary)
        choices = []
        if not tool_options.requires:
            final = FINAL if self.markup.has_channels else ""
            choices.append(f"{lark.markup(final)} {lark.json(self._reply_schema())}")
        names = [tool_options.named] if tool_options.named else list(tool_options.tools)
        if names:
            call = " | ".join(self._call(lark, name) for name in names)
            repeats = self._spelling.repeats and not (tool_options.single or tool_options.named)
            choices.append(f"(({call}) {SPACE})+" if repeats else call)
        return lark.text(f"{self._reasoning(lark, prompt_end)} ({' | '.join(choices)})")

    def _call(self, lark: Lark, name: str) -> str:
        head = lark.markup(self._spelling.head_for(name))
        return f"{head} {self._after_head(lark, name)}"

    def _reasoning(self, lark: Lark, prompt_end: str) -> str:
        """Return the grammar of the reasoning, which the prompt may have opened or closed."""
        tags = _ANALYSIS if self.markup.has_channels else self.markup.thinking_after(prompt_end)
        if tags is None:
            return ""
        opening, closing = tags
        if prompt_end.rstrip().endswith(closing):
            return ""
        rest = f"{lark.through(closing)} {SPACE}"
        is_open = self.markup.is_reasoning_after(prompt_end)
        return rest if is_open else f"({lark.markup(opening)} {rest})?"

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
        found = relaxed(schema)
        if found.is_looser:
            record(self.fix_id, "repaired", "relaxed a schema")
        return found.schema
