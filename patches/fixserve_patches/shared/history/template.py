"""Finds out which histories a chat template renders, by giving it small ones."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from fixserve.protocol.openai import text_part, tool_call
from fixserve.protocol.paths import Body
from fixserve_patches.shared.history.content import CallStyle, Message, with_reasoning

# The kinds of messages in a history. A kind is a role, or one of the names below.
Shape = tuple[str, ...]
CALL = "call"
CALLS = "two calls"
CALL_WITH_TEXT = "call with text"
CALL_WITH_NULL = "call with null content"
CUT_CALL = "cut call"
EMPTY_REPLY = "empty assistant"
# A role with this suffix stands for a message whose content is a list of parts.
IN_PARTS = " in parts"

_ONE_CALL = ("user", CALL, "tool")
TOOL_NAME = "probe_tool"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}}
_FUNCTION = {"name": TOOL_NAME, "description": "A tool.", "parameters": _PARAMETERS}
TOOLS: list[Body] = [{"type": "function", "function": _FUNCTION}]
# What shows that a value was printed as Python or as JSON, in place of being read.
_MISREAD = ("None", "'type'", '"type"', '\\"')
_FORMS: tuple[Any, ...] = ("as given", "object", "text", "quoted")
# What may stand for reasoning that a turn does not have. llama-server drops an empty text.
_BLANKS = (None, "", " ")
USUAL_FIELD = "reasoning_content"
_REASONING_FIELDS = (USUAL_FIELD, "reasoning", "thinking", "reasoning_text", "thought")
_THOUGHT = "ProbeThought"
# Mistral's templates take reasoning only as a part of the content, which the servers would refuse.
_IN_TEXT = ("[THINK]", "[/THINK]")

# Takes messages and tools, and gives the prompt as the server would, or None if that refuses.
Render = Callable[[list[Message], list[Body] | None], str | None]


@dataclass(frozen=True)
class ReasoningStyle:
    """Says where a template looks for an earlier turn's reasoning.

    That is a `field` of the message, or else its text between `tags`. A template for which it
    `displaces_text` refuses a call that has both. Some print it `only_with_calls`.
    """

    field: str = USUAL_FIELD
    displaces_text: bool = False
    only_with_calls: bool = False
    tags: tuple[str, str] | None = None


@dataclass
class Findings:
    """Caches what is known of one template, either with tools or without.

    `shapes` says which histories it renders, `styles` has its style for each type of arguments,
    and `blanks` says which stand-ins for reasoning it accepts. `tools` has, by the hash of a list
    of tools, the form that it needs of them, or None if it takes them as they are.
    `prompt_with_tools` is that of a short question.
    """

    shapes: dict[Shape, bool] = field(default_factory=dict)
    styles: dict[type, CallStyle] = field(default_factory=dict)
    blanks: dict[str | None, bool] = field(default_factory=dict)
    reasoning: ReasoningStyle | None = None
    prompt_with_tools: str | None = None
    tools: dict[int, list[Body] | None] = field(default_factory=dict)


def is_misread(prompt: str, usual: str | None) -> bool:
    """Return whether a prompt prints values that the `usual` one, from plain strings, does not."""
    return any(prompt.count(sign) > (usual or "").count(sign) for sign in _MISREAD)


@dataclass
class Template:
    """Probes a chat template for one request, whose calls have arguments of `argument_type`."""

    render: Render
    findings: Findings
    has_tools: bool
    argument_type: type = str

    def takes(self, *shape: str) -> bool:
        """Return whether all the texts of a history of this shape reach the prompt."""
        known = self.findings.shapes.get(shape)
        if known is None:
            has_calls = any("call" in kind for kind in shape)
            known = self._renders_sample(shape, self.style if has_calls else CallStyle())
            self.findings.shapes[shape] = known
        return known

    @property
    def style(self) -> CallStyle:
        """The style of tool calls that the template renders, and that changes them least."""
        if self.argument_type not in self.findings.styles:
            self.findings.styles[self.argument_type] = self._find_style()
        return self.findings.styles[self.argument_type]

    def _find_style(self) -> CallStyle:
        for named_results, short_ids, form in product((False, True), (False, True), _FORMS):
            style = CallStyle(form, short_ids, named_results)
            if self._renders_sample(_ONE_CALL, style):
                return self._in_native_syntax(style)
        return CallStyle()

    @property
    def blank_reasoning(self) -> str | None:
        """The reasoning that an assistant's turn needs if it has none. Most templates need None."""
        for blank in _BLANKS:
            if blank not in self.findings.blanks:
                sample = _Sample(CallStyle(), self.argument_type)
                messages = sample.of(("user", "assistant", "user"))
                prompt = self.prompt_for([with_reasoning(message, blank) for message in messages])
                self.findings.blanks[blank] = prompt is not None
            if self.findings.blanks[blank]:
                return blank
        return None

    @property
    def reasoning_style(self) -> ReasoningStyle:
        """The place of earlier reasoning. It is the usual one if the template has none."""
        if self.findings.reasoning is None:
            self.findings.reasoning = self._find_reasoning_style()
        return self.findings.reasoning

    def _find_reasoning_style(self) -> ReasoningStyle:
        shapes = (_ONE_CALL, ("user", "assistant", "user"))
        for name in _REASONING_FIELDS:
            if any(_THOUGHT in (self._with_thought(shape, name) or "") for shape in shapes):
                with_text = ("user", CALL_WITH_TEXT, "tool")
                is_refused = self.takes(*with_text) and self._with_thought(with_text, name) is None
                before_a_call = self._with_thought(("user", "assistant", CALL, "tool"), name)
                return ReasoningStyle(name, is_refused, _THOUGHT not in (before_a_call or _THOUGHT))
        # Its usual system prompt shows the model these tags.
        has_tags = _IN_TEXT[1] in (self._prompt([{"role": "user", "content": "Hello"}]) or "")
        return ReasoningStyle(tags=_IN_TEXT if has_tags else None)

    def _with_thought(self, shape: Shape, name: str) -> str | None:
        """Return the prompt of a sample whose second message has reasoning in this field."""
        question, reply, *rest = _Sample(self.style, self.argument_type).of(shape)
        return self._prompt([question, {**reply, name: _THOUGHT}, *rest])

    def prompt_for(self, messages: list[Message]) -> str | None:
        """Render exactly these messages. None means that the template refuses them."""
        return self.render(messages, TOOLS if self.has_tools else None)

    def _in_native_syntax(self, style: CallStyle) -> CallStyle:
        """Return the style with arguments as objects, if the template then writes them otherwise.

        Some templates pass text through, and write the model's own syntax only for an object.
        """
        with_objects = replace(style, arguments="object")
        if style.arguments != "as given" or not self._renders_sample(_ONE_CALL, with_objects):
            return style
        is_same = self._normalised_call(style) == self._normalised_call(with_objects)
        return style if is_same else with_objects

    def _normalised_call(self, style: CallStyle) -> str:
        """Return the prompt of a sample call, without whitespace and with one kind of quote."""
        prompt = self._prompt(_Sample(style, self.argument_type).of(_ONE_CALL)) or ""
        return "".join(prompt.split()).replace("'", '"')

    def _renders_sample(self, shape: Shape, style: CallStyle) -> bool:
        """Return whether each text of a sample history reaches the prompt, and none is misread."""
        sample = _Sample(style, self.argument_type)
        prompt = self._prompt(sample.of(shape))
        if prompt is None or not all(text in prompt for text in sample.texts):
            return False
        if any(f'\\"{text}' in prompt for text in sample.arguments):  # quoted twice
            return False
        plain = tuple(
            CALL if kind == CALL_WITH_NULL else kind.removesuffix(IN_PARTS) for kind in shape
        )
        if plain == shape:
            return True
        plain_sample = _Sample(style, self.argument_type)
        return not is_misread(prompt, self._prompt(plain_sample.of(plain)))

    def _prompt(self, sample: list[Message]) -> str | None:
        blank = self.blank_reasoning
        return self.prompt_for([with_reasoning(message, blank) for message in sample])


class _Sample:
    """Builds a history in which each text is a unique word, to be looked for in the prompt."""

    def __init__(self, style: CallStyle, argument_type: type) -> None:
        self._style = style
        self._argument_type = argument_type
        self._unanswered: list[str] = []
        self.texts: list[str] = []
        self.arguments: list[str] = []

    def of(self, shape: Shape) -> list[Message]:
        return [message for kind in shape for message in self._add(kind)]

    def _add(self, kind: str) -> Iterator[Message]:
        role = kind.removesuffix(IN_PARTS)
        if kind in (CALL, CALLS, CALL_WITH_TEXT, CUT_CALL, CALL_WITH_NULL):
            content: str | None = ""
            if kind == CALL_WITH_TEXT:
                content = self._text()
            elif kind == CALL_WITH_NULL:
                content = None
            calls = [self._call(kind) for _ in range(2 if kind == CALLS else 1)]
            yield {"role": "assistant", "content": content, "tool_calls": calls}
        elif kind == EMPTY_REPLY:
            yield {"role": "assistant", "content": ""}
        elif role == "tool":
            identifiers = self._unanswered or ["call_probe_lost"]
            self._unanswered = []
            for identifier in identifiers:
                result = {"role": role, "tool_call_id": identifier, "content": self._content(kind)}
                yield self._style.result(result, TOOL_NAME)
        else:
            name = {"name": TOOL_NAME} if role == "function" else {}
            yield {"role": role, "content": self._content(kind), **name}

    def _content(self, kind: str) -> object:
        in_parts = kind.endswith(IN_PARTS)
        return [text_part(self._text()), text_part(self._text())] if in_parts else self._text()

    def _text(self) -> str:
        self.texts.append(f"Probe{len(self.texts)}Text")
        return self.texts[-1]

    def _call(self, kind: str) -> Body:
        identifier = f"call_probe_{len(self.texts)}"
        self._unanswered.append(identifier)
        value = self._text()
        self.arguments.append(value)
        arguments: Any = {"key": value}
        if kind == CUT_CALL:
            arguments = f'{{"key": "{value}'
        elif self._argument_type is str:
            arguments = json.dumps(arguments)
        return self._style.call(tool_call(identifier, TOOL_NAME, arguments))
