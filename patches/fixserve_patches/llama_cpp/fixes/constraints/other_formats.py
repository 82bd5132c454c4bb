"""Constraints for a chat that goes through one of upstream's formats or handlers.

These write no calls that fixserve could guide. So a constraint is put in a form that upstream
enforces itself, or applied to the reply, or refused.
"""

from collections.abc import Iterable

from fixserve import Changes, Chunk, ReplyEditor, Request, record, refusal
from fixserve.protocol.paths import Body, objects_in
from fixserve_patches.shared.tool_calls.options import reply_schema_of, tool_options_of

ID = "llama-cpp.constraints"


class OtherFormat(ReplyEditor):
    """Applies a request's constraints. It does nothing until `begin` says that they are its job."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._tool_options = tool_options_of(request.body)
        self._has_begun = False
        # This says that the server is given a named tool, though the request has named none.
        self.names_a_tool = False

    def begin(self, chat_format: str | None) -> Changes:
        """Note that the model has such a format, and return the arguments that have to change."""
        self._has_begun = True
        tool_options = self._tool_options
        may_choose = tool_options.tools and self._request.body.get("tool_choice") == "auto"
        if chat_format == "chatml-function-calling" and may_choose:
            self._refuse_any_response_format()  # it then uses only grammars of its own
        if tool_options.named or not tool_options.requires:
            return None
        if len(tool_options.tools) > 1:
            message = (
                'This chat format cannot enforce a tool_choice of "required" among several tools. '
                "Name one of them, or start the server with --chat_format chat_template.default."
            )
            raise refusal(ID, "tool_choice", message)
        self.names_a_tool = True
        (name,) = tool_options.tools
        return {"tool_choice": {"type": "function", "function": {"name": name}}}

    def check_grammar(self, grammar: object) -> None:
        """Refuse a `response_format` that the handler has not made a grammar of."""
        if self._has_begun and grammar is None:
            self._refuse_any_response_format()

    def _refuse_any_response_format(self) -> None:
        if reply_schema_of(self._request.body) is not None:
            message = (
                "This chat format cannot enforce response_format here. Send it without tools, or "
                "start the server with --chat_format chat_template.default."
            )
            raise refusal(ID, "response_format", message)

    def edit(self, chunk: Chunk) -> Iterable[bytes]:
        """Leave out each call after the first if only one is allowed."""
        if self._has_begun and self._tool_options.single:
            chunk = chunk.edited(_with_one_call)
        return [chunk]


def _with_one_call(reply: Body) -> Body:
    choices = objects_in(reply.get("choices"))
    edited = [_choice_with_one_call(choice) for choice in choices]
    if edited == choices:
        return reply
    record(ID, "repaired", "left out a call after the first")
    return {**reply, "choices": edited}


def _choice_with_one_call(choice: Body) -> Body:
    field = "delta" if "delta" in choice else "message"
    message = choice.get(field) or {}
    calls = objects_in(message.get("tool_calls"))
    first = [call for place, call in enumerate(calls) if call.get("index", place) == 0]
    if first == calls:
        return choice
    return {**choice, field: {**message, "tool_calls": first}}
