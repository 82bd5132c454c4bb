"""Random calls, written as each family of models writes them."""

import json

MARKUP = [
    "<tool_call>",
    "</tool_call>",
    "<function=run>",
    "</function>",
    "<parameter=text>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|tool_call>",
    "<tool_call|>",
    "<|python_tag|>",
    "<|end|>",
    "<|channel|>",
    "<think>",
    "</think>",
    # Before another tag, these two would end the value.
    "</parameter>x",
    "</arg_value>x",
]
WORDS = [
    '"',
    "'",
    "\\",
    "\n",
    "\n\n",
    " ",
    "\t",
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    "```",
    "`",
    "<",
    "null",
    "true",
    "007",
    "1.50",
    "rm -rf",
    "caf\u00e9",
    "\u4f60\u597d",
    "\u05e9\u05dc",
    "\U0001f350",
]
PROPERTIES = {
    "text": {"type": "string"},
    "other": {"$ref": "#/$defs/Text"},
    "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "more": {"type": "object"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Text": {"type": "string"}}}
TOOLS = {"run": SCHEMA, "run_all": SCHEMA}


def random_call(chance):
    def text():
        return "".join(chance.choices([*MARKUP, *WORDS * 2], k=chance.randrange(6)))

    values = {
        "text": text(),
        "other": text(),
        "count": chance.choice([None, -3, 10**12]),
        "flag": chance.random() < 0.5,
        "more": {"list": [text(), 1.5, {"k": None}]},
    }
    keys = chance.sample(list(values), chance.randrange(4))
    return chance.choice(list(TOOLS)), {key: values[key] for key in keys}


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _plain(value):
    return value if isinstance(value, str) else _json(value)


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _qwen(name, arguments):
    each = "".join(f"<parameter={k}>\n{_plain(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{each}</function>\n</tool_call>"


def _glm(name, arguments):
    pairs = (
        f"<arg_key>{k}</arg_key><arg_value>{_plain(v)}</arg_value>" for k, v in arguments.items()
    )
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


WRITERS = {
    "json": lambda name, a: f"<tool_call>\n{_json({'name': name, 'arguments': a})}\n</tool_call>",
    "qwen": _qwen,
    "glm": _glm,
    "gemma": lambda name, a: f"<|tool_call>call:{name}{_gemma(a)}<tool_call|>",
    "mistral": lambda name, a: f"[TOOL_CALLS]{name}[ARGS]{_json(a)}",
    "list": lambda name, a: f"[TOOL_CALLS]{_json([{'name': name, 'arguments': a}])}",
    "bare": lambda name, a: _json({"name": name, "parameters": a}),
    "channels": lambda name, a: (
        f"<|start|>assistant<|channel|>commentary to=functions.{name}<|message|>{_json(a)}<|call|>"
    ),
}
