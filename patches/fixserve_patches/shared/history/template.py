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
CALL, CALLS, CALL_WITH_TEXT, CUT_CALL = "call", "two calls", "call with text", "cut call"
SILENT, NULL, IN_PARTS = "empty assistant", "call with null content", " in parts"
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

# Takes messages and tools, and gives the prompt as the server would, or None if that refuses.
Render = Callable[[list[Message], list[Body] | None], str | None]


@dataclass
class Findings:
    """What is known of one template, with tools or without."""

    shapes: dict[Shape, bool] = field(default_factory=dict)
    styles: dict[type, CallStyle] = field(default_factory=dict)
    blanks: dict[str | None, bool] = field(default_factory=dict)


def is_misread(prompt: str, usual: str | None) -> bool:
    """Return whether a prompt prints values that the `usual` one, from plain strings, does not."""
    return any(prompt.count(sign) > (usual or "").count(sign) for sign in _MISREAD)


@dataclass
class Template:
    """A template, as one request meets it. Its calls' arguments are of `argument_type`."""

    render: Render
    findings: Findings
    has_tools: bool
    argument_type: type = str

    def takes(self, *shape: str) -> bool:
        """Whether all the texts of such a history reach the prompt."""
        if (known := self.findings.shapes.get(shape)) is None:
            style = self.style if any("call" in kind for kind in shape) else CallStyle()
            known = self.findings.shapes[shape] = self._shows(shape, style)
        return known

    @property
    def style(self) -> CallStyle:
        """The first that works, and so the one that changes least."""
        if self.argument_type not in self.findings.styles:
            choices = product((False, True), (False, True), _FORMS)
            styles = (CallStyle(form, short, named) for named, short, form in choices)
            found = next((style for style in styles if self._shows(_ONE_CALL, style)), None)
            self.findings.styles[self.argument_type] = self._own(found) if found else CallStyle()
        return self.findings.styles[self.argument_type]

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

    def prompt_for(self, messages: list[Message]) -> str | None:
        """Render exactly these messages. None means that the template refuses them."""
        return self.render(messages, TOOLS if self.has_tools else None)

    def _own(self, style: CallStyle) -> CallStyle:
        """Some templates pass text through, and write the model's own syntax only for an object."""
        of_objects = replace(style, arguments="object")
        if style.arguments != "as given" or not self._shows(_ONE_CALL, of_objects):
            return style
        samples = (_Sample(each, self.argument_type) for each in (style, of_objects))
        given, own = ("".join((self._prompt(s.of(_ONE_CALL)) or "").split()) for s in samples)
        return style if own.replace("'", '"') == given.replace("'", '"') else of_objects

    def _shows(self, shape: Shape, style: CallStyle) -> bool:
        sample = _Sample(style, self.argument_type)
        prompt = self._prompt(sample.of(shape))
        if prompt is None or not all(text in prompt for text in sample.texts):
            return False
        if any(f'\\"{text}' in prompt for text in sample.arguments):
            return False
        plain = tuple(CALL if kind == NULL else kind.removesuffix(IN_PARTS) for kind in shape)
        if plain == shape:
            return True
        twin = _Sample(style, self.argument_type)
        return not is_misread(prompt, self._prompt(twin.of(plain)))

    def _prompt(self, sample: list[Message]) -> str | None:
        blank = self.blank_reasoning
        return self.prompt_for([with_reasoning(message, blank) for message in sample])


class _Sample:
    """A history in which each text is a word of its own."""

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
        if kind in (CALL, CALLS, CALL_WITH_TEXT, CUT_CALL, NULL):
            content = self._text() if kind == CALL_WITH_TEXT else None if kind == NULL else ""
            calls = [self._call(kind) for _ in range(2 if kind == CALLS else 1)]
            yield {"role": "assistant", "content": content, "tool_calls": calls}
        elif kind == SILENT:
            yield {"role": "assistant", "content": ""}
        elif role == "tool":
            identifiers, self._unanswered = self._unanswered or ["call_probe_lost"], []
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
        self._unanswered.append(identifier := f"call_probe_{len(self.texts)}")
        self.arguments.append(value := self._text())
        arguments: Any = {"key": value}
        given = json.dumps(arguments) if self._argument_type is str else arguments
        given = f'{{"key": "{value}' if kind == CUT_CALL else given
        return self._style.call(tool_call(identifier, TOOL_NAME, given))
