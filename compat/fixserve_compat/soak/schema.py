"""Makes requests from the fields of the chat API, and those that local servers add."""

import copy
import random
from typing import Any

_CALL = {"id": "call", "type": "function", "function": {"name": "look", "arguments": "{}"}}
_OBJECT = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "size": {"enum": [1, 2]}},
    "required": ["name"],
}
_TOOL = {"type": "function", "function": {"name": "look", "description": "", "parameters": _OBJECT}}

_ALWAYS: dict[str, list[Any]] = {
    "messages": [
        [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "\u00e9\x00?"}],
        [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "call", "content": "A fig."},
        ],
    ],
    "max_tokens": [1, 3],
}
# Values that every server has to serve.
COMMON: dict[str, list[Any]] = {
    "temperature": [0, 0.7, 2],
    "top_p": [0.1, 1],
    "top_k": [1, 40],
    "min_p": [0, 0.1],
    "seed": [0, 7],
    "stop": [" fig", [" pear", "m l"]],
    "presence_penalty": [-2, 0.5],
    "frequency_penalty": [0, 2],
    "repetition_penalty": [1, 1.3],
    "repeat_penalty": [1],
    "logit_bias": [{}, {"2335": -100}],
    "logprobs": [False],
    "n": [1],
    "stream": [True, False],
    "user": ["\u00e9\n"],
    "tools": [[]],
    "response_format": [{"type": "text"}],
}
# Right values that a server may refuse.
_OPTIONAL: dict[str, list[Any]] = {
    "logprobs": [True],
    "top_logprobs": [0, 3],
    "n": [2],
    "stream_options": [{"include_usage": True}],
    "tools": [[_TOOL]],
    "tool_choice": ["none", "required", {"type": "function", "function": {"name": "look"}}],
    "parallel_tool_calls": [True],
    "response_format": [
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"name": "thing", "schema": _OBJECT}},
    ],
    "grammar": ['root ::= " fig"+'],
    "chat_template_kwargs": [{"enable_thinking": False}],
    "repeat_last_n": [-1, 0, 5],
    "repetition_context_size": [5],
    "typical_p": [0.5],
    "xtc_probability": [0.5],
    "xtc_threshold": [0.1],
    "mirostat_mode": [2],
    "mirostat": [2],
    "dry_multiplier": [0.8],
}
_WRONG: list[Any] = [
    None,
    True,
    -1,
    -7.5,
    0,
    1e30,
    2**31,
    2**40,
    2**64,
    "",
    "x",
    "\ud83d",
    [],
    [1],
    [None],
    [[]],
    [{}],
    {},
    {"9999999": 5},
    {"-1": 5},
    {"type": "x"},
    [{"role": "x"}],
]


def request(chance: random.Random) -> tuple[dict[str, Any], bool]:
    """Return a body in which one field in ten is wrong, and whether every server must serve it."""
    fields = _ALWAYS | {name: COMMON[name] for name in chance.sample(list(COMMON), 6)}
    optional = chance.sample(list(_OPTIONAL), chance.choice([0, 3]))
    fields |= {name: _OPTIONAL[name] for name in optional}
    body = {name: chance.choice(values) for name, values in fields.items()}
    wrong = {name: _spoilt(value, chance) for name, value in body.items() if chance.random() < 0.1}
    if "max_tokens" in wrong:  # a wrong limit may mean none, and the run has to stay bounded
        body = {name: value for name, value in body.items() if name not in _OPTIONAL}
        wrong = {"max_tokens": wrong["max_tokens"], "logit_bias": {"2": 100}}
    return body | wrong, not (wrong or optional)


def _spoilt(value: Any, chance: random.Random) -> Any:
    """Return a wrong value, or this one with a wrong value somewhere inside."""
    if not (value and isinstance(value, (dict, list))) or chance.random() < 0.3:
        return chance.choice(_WRONG)
    value = copy.copy(value)
    place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[place] = _spoilt(value[place], chance)
    return value
