"""Gives the fields of a response that repeat its request, in the form of Open Responses."""

from typing import Any

from fixserve.protocol.paths import Body, objects_in

# A response has each of these. Where its request does not, it has the API's default.
_DEFAULTS: Body = {
    **dict.fromkeys(("instructions", "previous_response_id", "reasoning")),
    **dict.fromkeys(("max_output_tokens", "max_tool_calls")),
    **dict.fromkeys(("safety_identifier", "prompt_cache_key")),
    "background": False,
    "frequency_penalty": 0.0,
    "metadata": {},
    "parallel_tool_calls": True,
    "presence_penalty": 0.0,
    "store": True,
    "temperature": 1.0,
    "text": {},
    "tool_choice": "auto",
    "top_logprobs": 0,
    "top_p": 1.0,
    "truncation": "disabled",
}
_OF_A_FUNCTION = dict.fromkeys(("description", "parameters", "strict"))
_OF_A_SCHEMA = {"description": None, "strict": False}


def echo_of(request: Body) -> dict[str, Any]:
    """Return what a response says of the request that it answers."""
    echo = {
        name: usual if request.get(name) is None else request[name]
        for name, usual in _DEFAULTS.items()
    }
    echo["service_tier"] = "default"
    echo["tools"] = [_completed_tool(tool) for tool in objects_in(request.get("tools"))]
    if isinstance(echo["reasoning"], dict):
        echo["reasoning"] = {"effort": None, "summary": None, **echo["reasoning"]}
    if isinstance(echo["text"], dict):
        echo["text"] = {**echo["text"], "format": _completed_format(echo["text"].get("format"))}
    return echo


def _completed_tool(tool: Body) -> Body:
    return {**_OF_A_FUNCTION, **tool} if tool.get("type") == "function" else tool


def _completed_format(given: object) -> Body:
    if not isinstance(given, dict):
        return {"type": "text"}
    return {**_OF_A_SCHEMA, **given} if given.get("type") == "json_schema" else given
