"""Random replies for each real template: valid calls among ordinary text, and examples in code."""

import json
import random
import re
from dataclasses import dataclass

from real_templates import controls_of, renderer, source_of

from fixserve_compat.agents.scripted import templates
from fixserve_patches.shared.history.template import TOOLS
from fixserve_patches.shared.tool_calls import markup
from fixserve_patches.shared.tool_calls.learning import ARGUMENTS

TOOL = "probe_tool"
PROPERTIES = {
    "first_key": {"type": "string"},
    "second_key": {"type": "string"},
    "third_key": {"type": "integer"},
}
SCHEMAS = {TOOL: {"type": "object", "properties": PROPERTIES}}
# The first argument tells the calls of a reply apart.
EXAMPLE = "an example"

PARAGRAPHS = [
    "Let me look.",
    "I will read the file ",
    "First this, ",
    "The error says:\n> file not found",
    "> It failed.\n> Twice",
    ">>> import os",
    "Mind the ` sign.",
    "A lone backtick: `",
    "Use `ls` or ``a ` b``.",
    "Put ``` around code.",
    "Fences are ``` or ~~~",
    "```inline``` is no block.",
    "It is ~~gone~~ now, in ~/src.",
    "- one\n- two",
    "1. Read it:\n   - slowly",
    "* item\n\n    its second paragraph",
    "**Saving** it.",
    "_Now_ the rest",
    "# A heading",
    "| a | b |\n|---|---|",
    '"Quoted," she said.',
    "(An aside.)",
    "If a < b then [x].",
    "```python\nx = 1\n```",
    "~~~\n``` inside\n~~~",
    "1. Run:\n   ```sh\n   ls\n   ```",
    "> ```\n> quoted code\n> ```",
    "\u8ba9\u6211\u770b\u770b\u3002",
    "\u73b0\u5728\u8bfb\u53d6",
    "\u05e9\u05dc\u05d5\u05dd \u05dc\u05da",
    "\u0421\u0435\u0439\u0447\u0430\u0441, \u0441\u0435\u043a\u0443\u043d\u0434\u0443",
    "\U0001f350 Done",
]
# Many templates put nothing at all between text and a call.
GAPS = ["", "\n", "\n\n", " \n", "  \n\n", "\r\n"]
BLOCKS = [
    ("```\n", "\n```"),
    ("```xml\n", "\n```"),
    ("~~~\n", "\n~~~"),
    ("```\n# One:\n\n", "\nand so on\n```"),
    ("````md\n```\n", "\n```\n````"),
    ("- So:\n  ```\n  ", "\n  ```"),
]

_HERMES = "Qwen-Qwen3-0.6B"
# Its template adds an id, which its model does not write.
_WRITES_LIKE = {"Mistral-Small-3.2-24B-Instruct-2506": "unsloth-mistral-Devstral-Small-2507"}
_END_OF_TURN = re.compile(
    r"(<\|(tool_response>|(call|calls|eom_id)\|>)|<\uff5c(end.of.sentence|hy_eos).*)$"
)
# In these formats a call is a message of its own, so no text follows it and no code block holds it.
# Each has what begins a message of text, what leads from that to the call, and what ends the call.
_HARMONY = ("<|channel|>commentary<|message|>", "<|end|><|start|>assistant ", "")
_MUSE = (" to=commentary<|message|>", "<|eom|><|start|>assistant ", "")
_CHANNELS = dict.fromkeys(
    ["openai-gpt-oss-120b", "llm-jp-llm-jp-4.1-8b-thinking"],
    f"to=functions.{TOOL}<|channel|>commentary json<|message|>{json.dumps(ARGUMENTS)}",
)
_MESSAGES = {
    "openai-gpt-oss-120b": _HARMONY,
    "llm-jp-llm-jp-4.1-8b-thinking": _HARMONY,
    "muse-glimmer": _MUSE,
    "muse-spark": _MUSE,
    "thinkingmachines-Inkling": ("<|content_text|>", "<|end_message|>", "<|end_message|>"),
    "thinkingmachines-Inkling-2-Small": (
        "<|message_model|><|content_text|>",
        "<|end_message|>",
        "<|end_message|>",
    ),
    "Kimi-K3": (
        "<|close|>think<|sep|><|open|>response<|sep|>",
        "<|close|>response<|sep|>",
        "<|sep|>",
    ),
    "meetkai-functionary-medium-v3.2": ("all\n", "", ""),
}


def template_names():
    return sorted(path.stem for path in templates().glob("*.jinja"))


@dataclass(frozen=True)
class Dialect:
    """How the model of one template writes a reply. `start` is what comes before its text."""

    markup: markup.Markup
    prompt_end: str
    start: str
    sample_call: str
    has_messages: bool

    def call(self, value):
        return self.sample_call.replace("first value", value)


def variables_of(template):
    """Return the variables that turn a template's thinking on, on an unpatched server too."""
    return {"enable_thinking": True, **controls_of(template).on}


def dialect_of(template):
    render = renderer(template, **variables_of(template))
    learnt = markup.learn_markup(render, source_of(template))
    prompt_end = (render([{"role": "user", "content": "Hi"}], TOOLS) or "")[-40:]
    # A template with no calls gets the most usual form, which its model may have learnt anyway.
    call = _sample_call(_WRITES_LIKE.get(template, template)) or _sample_call(_HERMES)
    if template in _MESSAGES:
        start, before_call, after_call = _MESSAGES[template]
        return Dialect(learnt, prompt_end, start, before_call + call + after_call, True)
    start = f"Hm.{learnt.thinking[1]}" if learnt.is_reasoning_after(prompt_end) else ""
    return Dialect(learnt, prompt_end, start, call, False)


def _sample_call(template):
    sample = markup.learn_markup(renderer(template), source_of(template)).sample
    return _END_OF_TURN.sub("", sample or _CHANNELS.get(template, ""))


@dataclass(frozen=True)
class Reply:
    """`pieces` are all different. `values` are the first arguments of the calls that it means."""

    pieces: list[str]
    values: list[str]
    has_an_example: bool = False

    def __str__(self):
        return repr("".join(self.pieces))


def plain_reply(dialect, *, call_length=None):
    """Return a reply with one call, or with only so much of it."""
    text = dialect.start + ("Now." if dialect.has_messages else "")
    pieces = [text, dialect.call("value 0")[:call_length]]
    values = ["value 0"] if call_length is None else []
    return Reply([piece for piece in pieces if piece], values)


def random_replies(dialect, seed, count):
    """Return replies with calls among text. Every third also shows an example in a code block."""
    chance = random.Random(seed)
    replies = []
    while len(replies) < count:
        if dialect.has_messages:
            pieces = [dialect.start + _text(chance), dialect.call("value 0")]
            reply = Reply(pieces, ["value 0"])
        else:
            reply = _random_reply(chance, dialect, has_an_example=len(replies) % 3 == 1)
        if len(set(reply.pieces)) == len(reply.pieces):
            replies.append(reply)
    return replies


def _text(chance):
    paragraphs = chance.sample(PARAGRAPHS, chance.choice([1, 1, 2]))
    return chance.choice(["\n", "\n\n"]).join(paragraphs)


def _random_reply(chance, dialect, has_an_example):
    pieces = [dialect.start + _text(chance)]
    if has_an_example:
        opening, closing = chance.choice(BLOCKS)
        pieces[0] += f"\n\n{opening}"
        pieces += [dialect.call(EXAMPLE), f"{closing}\n{_text(chance)}"]
    values = [f"value {number}" for number in range(chance.choice([1, 1, 2]))]
    for value in values:
        pieces[-1] += chance.choice(GAPS)
        pieces.append(dialect.call(value))
        if chance.random() < 0.6:
            pieces.append(chance.choice(GAPS) + _text(chance))
    return Reply(pieces, values, has_an_example)
