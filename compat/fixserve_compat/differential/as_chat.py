"""Says a Messages or Responses request of the traffic as a chat completion request.

This shares no code with the gateway's translation, which it is there to check.
"""

from typing import Any

from fixserve_compat.differential.bodies import Body, without
from fixserve_compat.differential.routes import api_of


def as_chat(route: str, body: Body, release: str) -> Body:
    """Return the chat request that means the same. Any other API's body stays as it is."""
    api = api_of(route)
    if api == "anthropic":
        return _from_messages(body, release)
    if api == "responses":
        return _from_responses(body)
    return body


def _from_messages(body: Body, release: str) -> Body:
    # llama-server's own route puts nothing between the blocks, and its prompts must not change.
    separator = "" if release.startswith("llama-server") else "\n"
    system = separator.join(block["text"] for block in body["system"])
    chat = without(body, "system")
    chat["messages"] = _messages(system, body["messages"])
    if "tools" in body:
        chat["tools"] = [_function(tool, tool["input_schema"]) for tool in body["tools"]]
        chat["tool_choice"] = "required"
    return chat


def _from_responses(body: Body) -> Body:
    chat = without(body, "instructions", "input", "max_output_tokens", "text")
    chat["messages"] = _messages(body["instructions"], body["input"])
    chat["max_tokens"] = body["max_output_tokens"]
    if "tools" in body:
        chat["tools"] = [_function(tool, tool["parameters"]) for tool in body["tools"]]
    if "text" in body:
        described = without(body["text"]["format"], "type")
        chat["response_format"] = {"type": "json_schema", "json_schema": described}
    return chat


def _messages(system: str, turns: list[Body]) -> list[Body]:
    messages = [{"role": "system", "content": system}, *turns]
    return [{"role": each["role"], "content": _content(each["content"])} for each in messages]


def _content(content: str | list[Body]) -> str | list[Body]:
    if isinstance(content, str):
        return content
    return [_part(part) for part in content]


def _part(part: Body) -> Body:
    if "text" in part:
        return {"type": "text", "text": part["text"]}
    url = part.get("image_url") or "data:{media_type};base64,{data}".format(**part["source"])
    return {"type": "image_url", "image_url": {"url": url}}


def _function(tool: Body, schema: Any) -> Body:
    function = {"name": tool["name"], "description": tool["description"], "parameters": schema}
    return {"type": "function", "function": function}
