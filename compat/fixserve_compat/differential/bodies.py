"""An ordinary body for each route."""

import random
from typing import Any

from fixserve_compat.differential.tool_schemas import parameters
from fixserve_compat.workloads.chats import edited, history, text_only
from fixserve_compat.workloads.requests import ONLY_WORDS, WORDS, words

Body = dict[str, Any]

_ODD_TEXTS = ("caf\u00e9 \U0001f350", 'a "quoted" \\ line\r\n\tand more', '{"input_tokens":1000}')
_CALL_TOKENS = 48


def api_of(route: str) -> str:
    if "/messages" in route or "/responses" in route:
        return "anthropic" if "/messages" in route else "responses"
    if "/chat/" in route or route == "/apply-template":
        return "chat"
    return "text" if route.endswith(("/completion", "/completions")) else "other"


def _conversation(chance: random.Random) -> list[Body]:
    """Few topics, so that most prompts meet an earlier one in the cache."""
    turns = chance.randint(1, 3)
    messages = history(turns, topic=chance.choice(["Fruit", "Jam"]), system=75, size=4)
    if chance.random() < 0.3:
        messages = edited(messages, "user", chance.randint(1, turns))
    if chance.random() < 0.2:
        messages[-1] = messages[-1] | {"content": chance.choice(_ODD_TEXTS)}
    return messages


def ordinary(route: str, chance: random.Random) -> Body:
    text, api = words(chance.randint(1, 12), chance.randrange(4)), api_of(route)
    if api == "other":
        many = chance.choice([text, [text, "fig"]])
        bodies: dict[str, Body] = {
            "embedding": {"input": many},
            "rerank": {"query": text, "documents": ["fig", "plum"]},
            "detokenize": {"tokens": chance.sample(list(WORDS), 3)},
            "tokenize": {"input" if "extras" in route else "content": text},
            "infill": {"input_prefix": text, "input_suffix": "fig", "n_predict": 2},
        }
        return next(body for name, body in bodies.items() if name in route)
    body: Body = {"temperature": 0, "max_tokens": chance.randint(2, 5)}
    body |= {"stream": chance.random() < 0.5} if "_tokens" not in route else {}
    if api in ("chat", "text"):
        asked = {"messages": _conversation(chance)} if api == "chat" else {"prompt": text}
        return body | asked | {"logit_bias": ONLY_WORDS["logit_bias"]}
    system, *turns = (m for m in text_only(_conversation(chance)) if m["role"] != "tool")
    if api == "responses":
        body["max_output_tokens"] = body.pop("max_tokens")
        items = [{"type": "message", **turn} for turn in turns]
        return body | {"instructions": system["content"], "input": items}
    blocks = ["Be brief.", system["content"]]
    return body | {"system": [{"type": "text", "text": t} for t in blocks], "messages": turns}


def with_tool(route: str, body: Body, chance: random.Random, *arguments: Any) -> Body:
    """The model is made to call it, where the server has a way."""
    tool, schema = {"name": "write", "description": "Writes."}, parameters(*arguments)
    body = {name: value for name, value in body.items() if name != "logit_bias"}
    body |= {name: _CALL_TOKENS for name in ("max_tokens", "max_output_tokens") if name in body}
    if api_of(route) == "anthropic":
        return body | {"tools": [tool | {"input_schema": schema}], "tool_choice": {"type": "any"}}
    body |= {"tool_choice": "required", "parallel_tool_calls": False}
    if api_of(route) == "responses":
        return body | {"tools": [{"type": "function", **tool, "parameters": schema}]}
    named = {"type": "function", "function": {"name": tool["name"]}}
    body["tool_choice"] = chance.choice(["required", "required", "auto", named, named])
    return body | {"tools": [{"type": "function", "function": tool | {"parameters": schema}}]}
