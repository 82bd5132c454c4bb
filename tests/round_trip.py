"""Has a real template write calls, and reads them back as its model's reply."""

import json
from dataclasses import dataclass, field
from functools import cache

from real_templates import markup_of, renderer

from fixserve.protocol.chat_writer import ChatFields
from fixserve.protocol.events import Reasoning, Text
from fixserve.protocol.openai import tool_call
from fixserve_compat.agents.scripted import templates
from fixserve_patches.shared.history.fitting import fitted
from fixserve_patches.shared.history.template import TOOLS, Findings, Template
from fixserve_patches.shared.tool_calls.cursor import ParsedCall
from fixserve_patches.shared.tool_calls.markup import written_calls
from fixserve_patches.shared.tool_calls.options import ToolOptions
from fixserve_patches.shared.tool_calls.samples import Samples
from fixserve_patches.shared.tool_calls.turns import Turn

TEXT = {"type": "string"}
EDIT = {"type": "object", "properties": {"old": TEXT, "new": TEXT, "all": {"type": "boolean"}}}
SCHEMAS = {
    "write": {
        "type": "object",
        "properties": {"path": TEXT, "content": TEXT, "mode": TEXT},
        "required": ["path", "content"],
    },
    "remove": {"type": "object", "properties": {"path": TEXT}, "required": ["path"]},
    "get-time": {"type": "object", "properties": {}},
    "edit": {
        "type": "object",
        "properties": {
            "edits": {"type": "array", "items": EDIT},
            "lines": {"type": "array", "items": {"type": "integer"}},
            "ratio": {"type": "number"},
            "dry": {"type": "boolean"},
        },
    },
}
CONTENTS = {
    "a word": "plain",
    "nothing": "",
    "a space": " ",
    "indented": "    return 1",
    "space at the end": "a  ",
    "newlines around": "\n\nmiddle\n\n",
    "one newline at the end": "line\n",
    "Windows lines": "one\r\ntwo\r\n",
    "tabs": "\tall:\n\t\techo",
    "null": "null",
    "None": "None",
    "true": "true",
    "a number": "007",
    "a float": "1.50",
    "JSON": '{"a": [1, 2], "b": "c"}',
    "a list": "[1, 2]",
    "a quoted word": '"word"',
    "an apostrophe": "it's",
    "both quotes": "print('a', end=\"\")\nsay(\"it's\", 'so')",
    "a keyword like a parameter": "open('a', mode2='r')",
    "backslashes": "C:\\new\\table",
    "escapes in code": 'printf("a\\n");\nre = r"\\d+\\\\"\n',
    "an escape on one line": r"grep a\tb",
    "a control token": "<|some_token|> and a < |b|",
    "a backslash at the end": "a \\",
    "HTML": '<a href="x?a=1&amp;b=2">5 < 6 & 7</a>',
    "CDATA": "<x><![CDATA[raw]]></x>",
    "braces": "}}]) {{[(",
    "a code block": "```python\nx = 1\n```\n",
    "reasoning tags": "<think>no</think>",
    "other scripts": "caf\u00e9 \u4f60\u597d \u05e9\u05dc \U0001f350",
    "a long file": "".join(f'    print("line {n}", x[{n}])  # <{n}>\n' for n in range(60)),
}
_QUESTION = {"role": "user", "content": "Hi"}


@dataclass
class Said:
    """What a client makes of a reader's pieces. Arguments that are no JSON stay a text."""

    text: str
    reasoning: str
    calls: list
    finish: str
    pieces: list = field(repr=False)


def read(markup, prompt, schemas, reply, *, step, is_cut=False, own=None):
    """Stream a reply through a reader, so many characters at a time."""
    reader = markup.reader("test.tool-calls", prompt[-60:], ToolOptions(schemas), own, streams=True)
    pieces = []
    for start in range(0, len(reply), step):
        pieces += reader.feed(reply[start : start + step])
    pieces += reader.finish(is_cut=is_cut)
    fields = ChatFields(is_stream=True)
    functions = [call["function"] for call in fields.of(pieces).get("tool_calls", [])]
    return Said(
        "".join(piece.text for piece in pieces if isinstance(piece, Text)).strip(),
        "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)).strip(),
        [(function["name"], _parsed(function["arguments"])) for function in functions],
        fields.finish_reason("length" if is_cut else "stop"),
        pieces,
    )


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def templates_with_tools():
    """Return the templates that show their model its tools, or that write a call."""
    names = sorted(path.stem for path in templates().glob("*.jinja"))
    return [name for name in names if _has_tools(name)]


def _has_tools(name):
    template = template_of(name)
    has_calls = template.takes("user", "call", "tool")
    return has_calls or "probe_tool" in (template.render([_QUESTION], TOOLS) or "")


@cache
def template_of(name):
    return Template(renderer(name), Findings(), has_tools=True)


def prompt_of(name):
    """Return the end of a prompt, with any thought that it opens closed again."""
    prompt = renderer(name)([_QUESTION], TOOLS)
    markup = markup_of(name)
    return prompt + markup.thinking[1] if markup.is_reasoning_after(prompt) else prompt


def written(name, calls):
    """Return the reply in which the model of a template makes these calls.

    Where that has no place for calls, they are as fixserve writes them into a history.
    """
    template = template_of(name)
    parsed = [ParsedCall(*call, f"call0000{number}") for number, call in enumerate(calls)]
    if not template.takes("user", "call", "tool"):
        listed = [tool_call(call.id, call.name, json.dumps(call.arguments)) for call in parsed]
        calling = {"role": "assistant", "content": "", "tool_calls": listed}
        return fitted([_QUESTION, calling, _QUESTION], template)[1]["content"]
    markup = markup_of(name)
    text = written_calls(Samples(template), Turn(markup.thinking, markup.wrappers), parsed)
    if markup.has_channels:  # the turn's last token ends the reply
        return text.removesuffix("<|call|>")
    opening = markup.syntax.openings[0] if markup.syntax else ""
    return text.removeprefix(opening) if prompt_of(name).endswith(opening) else text
