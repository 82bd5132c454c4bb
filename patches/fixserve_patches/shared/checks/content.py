"""Checks what the model is asked to read: prompt, messages, tools and template arguments."""

from typing import Any

from fixserve import Request, RequestError, ServerFacts
from fixserve_patches.shared.checks.fields import Fields, refuse

# These steer the tokenizer call itself, so the server would get something other than token ids.
_RESERVED_ARGUMENTS = {
    "add_generation_prompt",
    "conversation",
    "return_assistant_tokens_mask",
    "return_tensors",
    "tokenize",
    "tools",
}
_TEXT_FIELDS = ("prompt", "suffix", "grammar", "stop", "model")


def check_content(request: Request, facts: ServerFacts) -> dict[str, Any]:
    fields = Fields(request.body)
    if fields.typed("model", str, "a model name") == "":
        fields.drop("model")
    if request.is_chat:
        _check_messages(fields)
        _check_template_inputs(fields)
    else:
        _check_prompt(fields)
    for name in _TEXT_FIELDS:
        _check_characters(name, fields.body.get(name))
    return fields.body


def _check_characters(name: str, value: object) -> None:
    """Refuse a text, or a list of texts, that cannot be encoded as UTF-8."""
    texts = value if isinstance(value, list) else [value]
    for text in texts:
        try:
            if isinstance(text, str) and not text.isascii():
                text.encode()
        except UnicodeEncodeError:
            message = f"{name} holds half of a UTF-16 surrogate pair. Send whole characters."
            raise RequestError(name, message) from None


def _check_prompt(fields: Fields) -> None:
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str):
        fields.body["prompt"] = prompt[0]
    elif not isinstance(prompt, str):
        fields.refuse("prompt", "one string (send a request for each prompt)")


def _check_messages(fields: Fields) -> None:
    messages = fields.get("messages")
    if not isinstance(messages, list):
        fields.refuse("messages", "a list of messages")
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(message, dict):
            refuse(where, "an object with a role and content", message)
        if not isinstance(message.get("role"), str):
            refuse(f"{where}.role", 'a string such as "user"', message.get("role"))
        _check_message_content(f"{where}.content", message.get("content"))


def check_tool_calls(request: Request, facts: ServerFacts) -> None:
    """Check the history's tool calls, for a server that reads them. Run `check_content` first."""
    if request.is_chat:
        for index, message in enumerate(request.body["messages"]):
            _check_tool_calls(f"messages[{index}].tool_calls", message.get("tool_calls") or [])


def _check_message_content(where: str, content: object) -> None:
    if content is None or isinstance(content, str):
        _check_characters("messages", content)
        return
    if not isinstance(content, list):
        refuse(where, "a string, a list of parts, or null", content)
    for index, part in enumerate(content):
        if not isinstance(part, dict) or not isinstance(part.get("type"), str):
            refuse(f"{where}[{index}]", 'an object with a "type"', part)
        if part["type"] == "text" and not isinstance(part.get("text"), str):
            refuse(f"{where}[{index}].text", "a string", part.get("text"))
        _check_characters("messages", part.get("text"))


def _check_tool_calls(where: str, calls: object) -> None:
    if not isinstance(calls, list):
        refuse(where, "a list of tool calls", calls)
    for index, call in enumerate(calls):
        if not (isinstance(call, dict) and isinstance(call.get("function") or {}, dict)):
            refuse(f"{where}[{index}]", 'an object whose "function" is an object', call)


def _check_template_inputs(fields: Fields) -> None:
    tools = fields.typed("tools", list, "a list of tools") or []
    for index, tool in enumerate(tools):
        if not isinstance(tool, dict):
            refuse(f"tools[{index}]", "an object", tool)
    arguments = fields.typed("chat_template_kwargs", dict, "an object") or {}
    if reserved := sorted(_RESERVED_ARGUMENTS & arguments.keys()):
        why = f"cannot set {reserved[0]}, which the server sets. Remove it."
        raise RequestError("chat_template_kwargs", f"chat_template_kwargs {why}")
