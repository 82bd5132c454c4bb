"""Ways for a request to be out of the ordinary. Each is a change to an ordinary body."""

import base64
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fixserve_compat.differential.bodies import Body, with_room_for_json, with_tool, without
from fixserve_compat.differential.routes import api_of
from fixserve_compat.differential.tool_schemas import AWKWARD, LOSING, PLAIN, parameters
from fixserve_compat.workloads.images import stripes

# Takes the route and an ordinary body.
Change = Callable[[str, Body, random.Random], Body]
# Takes the server's name and a changed body.
Rewording = Callable[[str, Body], Body]

_OPENAI = ("chat", "text")
_CHATS = ("chat", "anthropic", "responses")


@dataclass(frozen=True)
class Trait:
    """A change that can be made to the bodies of some APIs.

    Each of `rewordings` says the same as the changed body, in terms that a bare server may read.
    """

    apis: tuple[str, ...]
    change: Change
    weight: int = 1
    greedy: bool = True
    rewordings: tuple[Rewording, ...] = ()


def _one_of(*changes: Body) -> Change:
    return lambda _, body, chance: body | chance.choice(changes)


def _tool(*tables: dict[str, Any]) -> Change:
    """Return a change that offers a tool, with an argument from each table of shapes."""

    def change(route: str, body: Body, chance: random.Random) -> Body:
        arguments = [chance.choice(list(table.values())) for table in tables]
        return with_tool(route, body, chance, *arguments)

    return change


def _history(content: Any, arguments: str) -> Change:
    """Return a change that ends the chat with a tool call and its result."""
    call = {"id": "call", "type": "function", "function": {"name": "run", "arguments": arguments}}
    turns = [
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call", "content": "A fig."},
    ]
    return lambda _, body, chance: body | {"messages": [*body["messages"][:2], *turns]}


def _call_as_servers_read_it(_: str, body: Body) -> Body:
    """Give the call's turn a text, and make arguments that were cut the text of one argument."""
    *earlier, calling, result = body["messages"]
    (call,) = calling["tool_calls"]
    arguments = call["function"]["arguments"]
    if not arguments.endswith("}"):
        arguments = json.dumps({"arguments": arguments})
    whole = call | {"function": call["function"] | {"arguments": arguments}}
    return body | {"messages": [*earlier, calling | {"content": "", "tool_calls": [whole]}, result]}


def _call_as_text(server: str, body: Body) -> Body:
    """Write the call in the usual tags, for a template that has no place for calls."""
    *earlier, calling, result = _call_as_servers_read_it(server, body)["messages"]
    function = calling["tool_calls"][0]["function"]
    call = {"name": function["name"], "arguments": json.loads(function["arguments"])}
    text = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    return body | {"messages": [*earlier, {"role": "assistant", "content": text}, result]}


def _billing_line(_: str, body: Body, chance: random.Random) -> Body:
    return _with_billing_line(body, f"cc_version=2.1; cch={chance.getrandbits(20):05x}")


def _fixed_billing_line(_: str, body: Body) -> Body:
    return _with_billing_line(body, "cc_version=0")


def _with_billing_line(body: Body, fields: str) -> Body:
    line = {"type": "text", "text": f"x-anthropic-billing-header: {fields};"}
    return body | {"system": [line, *body["system"][1:]]}


def _image(route: str, body: Body, chance: random.Random) -> Body:
    data = base64.b64encode(stripes(chance.randrange(1, 9))).decode()
    url = f"data:image/png;base64,{data}"
    text = {"type": "text", "text": "What is it?"}
    parts: dict[str, list[Body]] = {
        "chat": [{"type": "image_url", "image_url": {"url": url}}, text],
        "responses": [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}],
        "anthropic": [
            {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": data},
            },
            text,
        ],
    }
    turns = [{"role": "user", "content": parts[api_of(route)]}]
    return body | {"input" if "input" in body else "messages": turns}


def _in_parts(_: str, body: Body, chance: random.Random) -> Body:
    *earlier, last = body["messages"]
    parts = [{"type": "text", "text": last["content"]}]
    return body | {"messages": [*earlier, last | {"content": parts}]}


def _as_text(_: str, body: Body) -> Body:
    *earlier, last = body["messages"]
    return body | {"messages": [*earlier, last | {"content": last["content"][0]["text"]}]}


def _logprobs(route: str, body: Body, chance: random.Random) -> Body:
    if api_of(route) == "text":
        return body | {"logprobs": chance.choice([1, 3])}
    return body | {"logprobs": True} | chance.choice([{}, {"top_logprobs": 3}])


def _format(shapes: dict[str, Any]) -> Change:
    def change(route: str, body: Body, chance: random.Random) -> Body:
        described = {"name": "reply", "schema": parameters(chance.choice(list(shapes.values())))}
        body = with_room_for_json(body, chance)
        if api_of(route) == "responses":
            return body | {"text": {"format": {"type": "json_schema", **described}}}
        return body | {"response_format": {"type": "json_schema", "json_schema": described}}

    return change


def _any_json(_: str, body: Body, chance: random.Random) -> Body:
    return with_room_for_json(body, chance) | {"response_format": {"type": "json_object"}}


def _one_choice(_: str, body: Body) -> Body:
    return body | {"n": 1}


def _with_a_count_of_logprobs(_: str, body: Body) -> Body:
    return {"top_logprobs": 0} | body


def _without_nulls(_: str, body: Body) -> Body:
    return without(body, *_NULLS)


def _own_penalty(server: str, body: Body) -> Body:
    name = "repetition_penalty" if server.startswith("mlx") else "repeat_penalty"
    return without(body, "repeat_penalty", "repetition_penalty") | {name: 1.3}


def _listed_stop(_: str, body: Body) -> Body:
    return body | {"stop": [body["stop"]]} if isinstance(body["stop"], str) else body


def _own_limit(_: str, body: Body) -> Body:
    return without(body, "max_completion_tokens") | {"max_tokens": body["max_completion_tokens"]}


_NULLS = dict.fromkeys(("stop", "seed", "top_p", "n", "logprobs", "presence_penalty", "tools"))
_SAMPLERS: list[Body] = [
    {"temperature": 0.8, **more}
    for more in ({"top_p": 0.9}, {"top_k": 5, "seed": 3}, {"min_p": 0.1}, {"seed": 2**31 + 1})
]
# Values of no effect, as clients fill them in, and fields of other servers.
_NEUTRAL: list[Body] = [
    {"n": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "user": "caf\u00e9"},
    {"seed": 7},
    {"store": False, "metadata": {"a": "b"}, "service_tier": "auto", "keep_alive": "5m"},
    {"response_format": {"type": "text"}, "tools": []},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"typical_p": 1, "top_n_sigma": -1, "xtc_probability": 0.0, "xtc_threshold": 0.1},
    {"repeat_penalty": 1, "repeat_last_n": 64, "mirostat": 0, "best_of": 1},
]
# One server or another serves each of these.
_LOOSE: list[Body] = [
    {"seed": -5},
    {"seed": -1},
    {"seed": 2**40},
    {"top_k": -1},
    {"top_k": -2},
    {"top_p": 1.5},
    {"top_p": "0.9"},
    {"top_k": "40"},
    {"top_k": 40.0},
    {"n": 0},
    {"best_of": 2},
    {"xtc_threshold": 7},
    {"typical_p": 0},
    {"typical_p": -1},
    {"repeat_last_n": "all"},
    {"repetition_context_size": -7},
    {"stream_options": {}},
    {"stop": []},
    {"logit_bias": None},
    {"chat_template_kwargs": {"padding": True}},
    {"repeat_penalty": None},
    {"logprobs": False},
]
_WRONG: list[Body] = [
    {"temperature": "hot"},
    {"stop": [1]},
    {"max_tokens": "many"},
    {"top_k": [1]},
    {"logit_bias": {"9999999": 5}},
    {"prompt": [[]], "messages": "Hi"},
    {"top_p": {}},
]
_CALL_FORMS = (_call_as_servers_read_it, _call_as_text)

TRAITS = {
    "neutral": Trait(_OPENAI, _one_of(*_NEUTRAL), weight=4),
    "sampled": Trait(_OPENAI, _one_of(*_SAMPLERS), weight=2, greedy=False),
    "tool": Trait(_CHATS, _tool(PLAIN), weight=5),
    "awkward tool": Trait(_CHATS, _tool(AWKWARD, PLAIN), weight=5),
    "tool that loses its grammar": Trait(_CHATS, _tool(LOSING, PLAIN), weight=4),
    "earlier call": Trait(("chat",), _history("", '{"command":"ls"}'), rewordings=_CALL_FORMS),
    "cut call": Trait(("chat",), _history("", '{"command":"ls'), rewordings=_CALL_FORMS),
    "null content": Trait(("chat",), _history(None, "{}"), rewordings=_CALL_FORMS),
    "billing line": Trait(("anthropic",), _billing_line, rewordings=(_fixed_billing_line,)),
    "text in parts": Trait(("chat",), _in_parts, rewordings=(_as_text,)),
    "image": Trait(_CHATS, _image, weight=2),
    "n": Trait(_OPENAI, _one_of({"n": 2}, {"n": 3}, {"n": 8}), weight=2, rewordings=(_one_choice,)),
    "logprobs": Trait(_OPENAI, _logprobs, weight=3, rewordings=(_with_a_count_of_logprobs,)),
    "usage": Trait(
        _OPENAI, _one_of({"stream": True, "stream_options": {"include_usage": True}}), weight=2
    ),
    "stop": Trait(
        _OPENAI,
        _one_of({"stop": [" fig", " pear", " plum"]}, {"stop": " apple"}),
        rewordings=(_listed_stop,),
    ),
    "penalty": Trait(_OPENAI, _one_of({"presence_penalty": 1.5}, {"frequency_penalty": 1.5})),
    "either penalty": Trait(
        _OPENAI,
        _one_of({"repeat_penalty": 1.3}, {"repetition_penalty": 1.3}),
        rewordings=(_own_penalty,),
    ),
    "newer limit": Trait(
        ("chat",), _one_of({"max_completion_tokens": 3}), rewordings=(_own_limit,)
    ),
    "nulls": Trait(_OPENAI, _one_of(_NULLS), rewordings=(_without_nulls,)),
    "loose value": Trait(_OPENAI, _one_of(*_LOOSE), weight=5),
    "wrong value": Trait(_OPENAI, _one_of(*_WRONG), greedy=False),
    "several prompts": Trait(("text",), _one_of({"prompt": ["fig", "plum"]}, {"prompt": ["fig"]})),
    "ids": Trait(("text",), _one_of({"prompt": [2335, 18526]})),
    "schema": Trait(("chat", "responses"), _format(PLAIN), weight=2),
    "JSON": Trait(("chat",), _any_json),
    "grammar": Trait(_OPENAI, _one_of({"grammar": 'root ::= (" fig" | " plum"){1,9}'})),
}
