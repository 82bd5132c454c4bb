"""Makes an ordinary body for each route."""

import random
from typing import Any

from fixserve_compat.differential.routes import api_of, only_counts
from fixserve_compat.differential.tool_schemas import parameters
from fixserve_compat.workloads.chats import edited, history, text_only
from fixserve_compat.workloads.requests import ONLY_WORDS, WORDS, words

Body = dict[str, Any]

_ODD_TEXTS = ("caf\u00e9 \U0001f350", 'a "quoted" \\ line\r\n\tand more', '{"input_tokens":1000}')
_JSON_TOKENS = 48
# Under a grammar, these biases make a random model end its JSON before the limit cuts it. The ids
# are SmolLM2's, for the end of a turn and for " } ] { : ,
_SHORT_JSON = {"2": 95, "18": 60, "109": 50, "77": 45, "107": 30, "42": 30, "28": 30}


def without(body: Body, *names: str) -> Body:
    """Return a copy of `body` that lacks the named fields."""
    return {name: value for name, value in body.items() if name not in names}


def ordinary(route: str, chance: random.Random) -> Body:
    """Return a greedy request that every server with this route has to serve."""
    text = words(chance.randint(1, 12), chance.randrange(4))
    api = api_of(route)
    if api == "other":
        return _for_other_route(route, text, chance)
    body: Body = {"temperature": 0, "max_tokens": chance.randint(2, 5)}
    if not only_counts(route):
        body["stream"] = chance.random() < 0.5
    if api == "text":
        return body | {"prompt": text, "logit_bias": ONLY_WORDS["logit_bias"]}
    messages = _conversation(chance)
    if api == "chat":
        return body | {"messages": messages, "logit_bias": ONLY_WORDS["logit_bias"]}
    system, *turns = (message for message in text_only(messages) if message["role"] != "tool")
    if api == "responses":
        body["max_output_tokens"] = body.pop("max_tokens")
        items = [{"type": "message", **turn} for turn in turns]
        return body | {"instructions": system["content"], "input": items}
    blocks = [{"type": "text", "text": text} for text in ("Be brief.", system["content"])]
    return body | {"system": blocks, "messages": turns}


def _for_other_route(route: str, text: str, chance: random.Random) -> Body:
    bodies: dict[str, Body] = {
        "embedding": {"input": chance.choice([text, [text, "fig"]])},
        "rerank": {"query": text, "documents": ["fig", "plum"]},
        "detokenize": {"tokens": chance.sample(list(WORDS), 3)},
        "tokenize": {"input" if "extras" in route else "content": text},
        "infill": {"input_prefix": text, "input_suffix": "fig", "n_predict": 2},
    }
    return next(body for name, body in bodies.items() if name in route)


def _conversation(chance: random.Random) -> list[Body]:
    """Return a chat on one of few topics, so that most prompts share a prefix with a cached one."""
    turns = chance.randint(1, 3)
    messages = history(turns, topic=chance.choice(["Fruit", "Jam"]), system=75, size=4)
    if chance.random() < 0.3:
        messages = edited(messages, "user", chance.randint(1, turns))
    if chance.random() < 0.2:
        messages[-1] = messages[-1] | {"content": chance.choice(_ODD_TEXTS)}
    return messages


def with_room_for_json(body: Body, chance: random.Random) -> Body:
    """Raise the token limit, and mostly bias the model so that it finishes its JSON."""
    body = without(body, "logit_bias")
    limit = "max_output_tokens" if "max_output_tokens" in body else "max_tokens"
    body[limit] = _JSON_TOKENS
    if chance.random() < 0.7:
        body["logit_bias"] = _SHORT_JSON
    return body


def with_tool(route: str, body: Body, chance: random.Random, *arguments: Any) -> Body:
    """Offer a tool with arguments of these shapes, and mostly force the model to call it."""
    tool = {"name": "write", "description": "Writes."}
    schema = parameters(*arguments)
    body = with_room_for_json(body, chance)
    if api_of(route) == "anthropic":
        return body | {"tools": [tool | {"input_schema": schema}], "tool_choice": {"type": "any"}}
    body |= {"tool_choice": "required", "parallel_tool_calls": False}
    if api_of(route) == "responses":
        return body | {"tools": [{"type": "function", **tool, "parameters": schema}]}
    named = {"type": "function", "function": {"name": tool["name"]}}
    body["tool_choice"] = chance.choice(["required", "required", "auto", named, named])
    return body | {"tools": [{"type": "function", "function": tool | {"parameters": schema}}]}
