"""Anthropic and Responses requests as chats, since only a chat can be rendered by the server.

A slip here costs time and never changes a reply: the client's own request is what gets sent.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

Body = Mapping[str, Any]

# Claude Code stamps each request, and the server holds the stamp still.
_BILLING_STAMP = re.compile(r"\A(x-anthropic-billing-header:(?:(?!cch=).){0,999}cch=).{5};", re.S)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content or ""


def _call(identifier: str, name: str, arguments: str) -> Body:
    return {
        "id": identifier,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _chat(body: Body, messages: list[Any], functions: list[Body], reasoning: Any) -> Body:
    chat = {"messages": messages, "chat_template_kwargs": body.get("chat_template_kwargs") or {}}
    if effort := (reasoning or {}).get("effort") or body.get("reasoning_effort"):
        chat["reasoning_effort"] = effort
    tools = [{"type": "function", "function": function} for function in functions]
    return chat | ({"tools": tools} if tools else {})


def anthropic_as_chat(body: Body) -> Body:
    messages = []
    if (system := body.get("system")) is not None:
        texts = [system] if isinstance(system, str) else [_text([block]) for block in system]
        text = "".join(_BILLING_STAMP.sub(r"\1fffff;", text) for text in texts)
        messages.append({"role": "system", "content": text})
    turns = [turn for message in body["messages"] for turn in _anthropic_turns(message)]
    functions: list[Body] = [
        {
            "name": tool.get("name", ""),
            "description": tool.get("description", ""),
            "parameters": tool.get("input_schema", {}),
        }
        for tool in body.get("tools") or ()
    ]
    chat = _chat(body, [*messages, *turns], functions, body.get("output_config"))
    return {**chat, **(body.get("extra_params") or {})}


def _anthropic_turns(message: Body) -> Iterator[Body]:
    blocks = message.get("content")
    if not isinstance(blocks, list):
        yield message
        return
    texts = [block for block in blocks if block["type"] == "text"]
    extras = {
        "reasoning_content": "".join(block.get("thinking", "") for block in blocks),
        "tool_calls": [
            _call(block["id"], block["name"], json.dumps(block["input"], separators=(",", ":")))
            for block in blocks
            if block["type"] == "tool_use"
        ],
    }
    if texts or any(extras.values()):
        given = {name: value for name, value in extras.items() if value}
        yield {"role": message["role"], "content": texts or "", **given}
    for block in (block for block in blocks if block["type"] == "tool_result"):
        result = _text(block.get("content"))
        yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}


def responses_as_chat(body: Body) -> Body:
    messages: list[dict[str, Any]] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    items = body["input"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            result = _text(item["output"])
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": result})
        elif item.get("role", "assistant") != "assistant":
            messages.append({"role": item["role"], "content": _text(item["content"])})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            if kind == "function_call":
                call = _call(item["call_id"], item["name"], item["arguments"])
                messages[-1].setdefault("tool_calls", []).append(call)
            elif kind == "reasoning":
                messages[-1]["reasoning_content"] = _text(item.get("content"))
            else:
                messages[-1]["content"] += _text(item["content"])
    functions: list[Body] = [
        {name: value for name, value in tool.items() if name != "type"}
        | {"strict": tool.get("strict", True)}
        for tool in body.get("tools") or ()
        if tool.get("type") == "function"
    ]
    return _chat(body, messages, functions, body.get("reasoning"))
