"""Gives each message of a history the first form that its template takes at that place.

The form depends on the messages before it, so that earlier turns stay as they were and the prompt
cache keeps them. A history that the template renders whole is left as it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fixserve.protocol.openai import parts_of
from fixserve.protocol.paths import Body
from fixserve_patches.shared.history import content
from fixserve_patches.shared.history.content import INSTRUCTIONS, Message, calls_of, without
from fixserve_patches.shared.history.outline import renders_whole
from fixserve_patches.shared.history.template import (
    CALL,
    CALL_WITH_TEXT,
    CALLS,
    CUT_CALL,
    IN_PARTS,
    NULL,
    SILENT,
    Shape,
    Template,
)

# For a template that wants a turn where the history has none.
_FILLERS: dict[str, Message] = {
    "user": {"role": "user", "content": "Continue."},
    "assistant": {"role": "assistant", "content": "..."},
}
_AFTER_CALLS = ("tool", *INSTRUCTIONS)
_BETWEEN_MERGED = "\n\n"
_ROLES = (*INSTRUCTIONS, "user", "assistant", "tool", "function")
# The shortest history in which a kind has its usual place, without it.
_BEFORE: dict[str, Shape] = {"user": (), "assistant": ("user",), "tool": ("user", CALL)}


def fitted(messages: list[Message], template: Template) -> list[Message]:
    """The same list, if nothing has to change."""
    if not (messages and content.is_well_formed(messages) and template.takes("user")):
        return messages
    given = (call["function"].get("arguments") for m in messages for call in calls_of(m))
    template = replace(template, argument_type=dict if type(next(given, "")) is dict else str)
    history = _History(template, messages, keeps_system=template.takes("system", "user"))
    # Some templates have a place for the system prompt only while the user has the last word.
    if history.has_system and not template.takes("system", *history.end):
        history = _History(template, messages, keeps_system=False)
    # The small samples can fail where this history does not, so it has the last word.
    if history.messages == messages or renders_whole(messages, template):
        return messages
    return history.messages


class _History:
    """A fitted history. `end` is a short shape that ends as it does."""

    def __init__(self, template: Template, given: list[Message], *, keeps_system: bool) -> None:
        self._template = template
        self._keeps_system = keeps_system
        self._tool_names: dict[str, str] = {}
        self._turns: list[list[Message]] = []
        self.end: Shape = ()
        answers = (n for n, m in enumerate(given) if m["role"] == "assistant" and not calls_of(m))
        last_answer = max(answers, default=-1)
        first = next((n for n, m in enumerate(given) if m.get("content")), len(given))
        readable = [self._readable(m, is_later=n > first) for n, m in enumerate(given)]
        for index, message, results in _exchanges(readable):
            if calls_of(message):
                self._add_calls(message, results, is_answered=index < last_answer)
            else:
                self._add(message)
        if not (self.end and self._template.takes(*self.end)):
            self._add(_FILLERS["user"])
        blank = template.blank_reasoning
        self.messages = [content.with_reasoning(_merged(turn), blank) for turn in self._turns]
        self.has_system = self.messages[0]["role"] == "system" and "system" not in self.end[:1]

    def _readable(self, message: Message, *, is_later: bool) -> Message:
        message, takes = content.with_plain_parts(message), self._template.takes
        role, given = message["role"], message.get("content")
        if isinstance(given, list):
            if not (given and role in _ROLES and self._takes_parts(role, is_later=is_later)):
                message = {**message, "content": content.joined(given, "\n")}
        elif given is None and not (calls_of(message) and takes("user", NULL, "tool")):
            message = {**message, "content": ""}
        return message

    def _takes_parts(self, role: str, *, is_later: bool) -> bool:
        takes = self._template.takes
        if takes(*_BEFORE.get(role, ()), role + IN_PARTS, *_closing(role, ())):
            return True
        if not (is_later and role in INSTRUCTIONS):
            return False
        # Gemma 4 reads the parts of every instruction but the first. One may become a user's turn.
        return (
            takes("system", role + IN_PARTS, "user")
            and takes("user", role + IN_PARTS, "assistant", "user")
            and takes("user" + IN_PARTS)
        )

    def _takes(self, *kinds: str) -> bool:
        closing = _closing(kinds[-1], (*self.end, *kinds[:-1]))
        # The leading instructions are forgotten after the first turn, which must do without them.
        is_first = kinds[0] not in INSTRUCTIONS and all(each in INSTRUCTIONS for each in self.end)
        starts = (self.end, ()) if is_first else (self.end,)
        return all(self._template.takes(*start, *kinds, *closing) for start in starts)

    def _append(self, message: Message, kind: str) -> None:
        self._turns.append([message])
        self.end = _shortened(self.end, kind)

    def _add(self, message: Message) -> None:
        role = message["role"]
        if role not in _ROLES:  # the template's own, such as "documents"
            self._turns.append([message])
        elif role in INSTRUCTIONS:
            self._add_instruction(message)
        elif role in ("tool", "function"):
            self._add_result(message)
        elif role == "user" or message["content"]:
            self._add_turn(message, role)
        elif self._takes(SILENT):
            self._append(message, SILENT)

    def _add_instruction(self, message: Message) -> None:
        is_leading = all(kind in INSTRUCTIONS for kind in self.end)
        if self._keeps_system or not is_leading:
            for role in (message["role"], "system"):
                if self._takes(role):
                    return self._append({**message, "role": role}, role)
        # A user's turn after a tool's result would end the task for templates such as Qwen's,
        # which then drop the reasoning of the turns before it.
        if self.end and (is_leading or self.end[-1] == "tool"):
            return self._turns[-1].append(message)
        return self._add_turn({**message, "role": "user"}, "user")

    def _add_result(self, message: Message) -> None:
        role, name = message["role"], self._tool_names.get(str(message.get("tool_call_id")), "")
        if self._takes(role):
            self._append(self._template.style.result(message, name) if name else message, role)
        elif self.end[-1:] == ("tool",):
            self._turns[-1].append(message)
        else:
            self._add_turn({"role": "user", "content": message["content"]}, "user")

    def _add_turn(self, message: Message, role: str) -> None:
        if self._takes(role) or (self.end[-1:] != (role,) and self._make_way(role)):
            self._append(message, role)
        elif self._turns:
            self._turns[-1].append(message)
        else:
            self._append(message, role)

    def _make_way(self, kind: str) -> bool:
        """Adds a turn of the other side, if the template then takes this kind."""
        other = "assistant" if kind == "user" else "user"
        if takes_it := self._takes(other, kind):
            self._append(_FILLERS[other], other)
        return takes_it

    def _add_calls(self, message: Message, results: list[Message], *, is_answered: bool) -> None:
        calls, takes = calls_of(message), self._template.takes
        if not takes("user", CALL, "tool"):
            for each in (content.calls_as_text(message), *results):
                self._add(each)
            return
        # gpt-oss's template drops the text beside a call once an answer has followed.
        then = ("assistant", "user") if is_answered else ()
        if message.get("content") and not takes("user", CALL_WITH_TEXT, "tool", *then):
            self._add(without(message, "tool_calls"))
            message = without(message, "reasoning_content", "reasoning") | {"content": ""}
        if len(calls) > 1 and not takes("user", CALLS, "tool"):
            for single, own in _one_by_one(message, results):
                self._add_calls(single, own, is_answered=is_answered)
            return
        if self._takes(CALL) or self._make_way(CALL):
            self._append(self._in_style(message), CALL)
        else:
            self._add(content.calls_as_text(message))
        self._tool_names |= {str(call.get("id")): call["function"]["name"] for call in calls}
        for result in results:
            is_expected = result["role"] == "tool" and self.end[-2:] == (CALL, "tool")
            if is_expected and (name := self._tool_names.get(str(result.get("tool_call_id")))):
                self._turns.append([self._template.style.result(result, name)])
            else:
                self._add(result)

    def _in_style(self, message: Message) -> Message:
        style, whole = self._template.style, content.with_whole_arguments(message)
        are_texts = all(type(c["function"].get("arguments")) is str for c in calls_of(message))
        if whole is not message and are_texts and style.arguments != "object":
            whole = message if self._template.takes("user", CUT_CALL, "tool") else whole
        return {**whole, "tool_calls": [*map(style.call, calls_of(whole))]}


def _exchanges(messages: Sequence[Message]) -> Iterator[tuple[int, Message, list[Message]]]:
    """Each message, and for one with calls the results. Instructions among those come last."""
    index = 0
    while index < len(messages):
        end, has_calls = index + 1, calls_of(messages[index])
        while has_calls and end < len(messages) and messages[end]["role"] in _AFTER_CALLS:
            end += 1
        following = sorted(messages[index + 1 : end], key=lambda m: m["role"] != "tool")
        yield index, messages[index], following
        index = end


def _one_by_one(message: Message, results: list[Message]) -> Iterator[tuple[Body, list[Message]]]:
    """A message for each call, with its result. The last gets those that answer no call."""
    calls = calls_of(message)
    places = {str(call.get("id")): index for index, call in enumerate(calls)}
    own: list[list[Message]] = [[] for _ in calls]
    for result in results:
        own[places.get(str(result.get("tool_call_id")), -1)].append(result)
    for call, answers in zip(calls, own, strict=True):
        yield {**message, "tool_calls": [call]}, answers
        message = {"role": "assistant", "content": ""}


def _closing(kind: str, before: Shape) -> Shape:
    """What makes a whole history of one that ends with this kind."""
    if kind in INSTRUCTIONS:
        awaits_answer = before[-1:] in (("user",), ("tool",))
        return ("assistant", "user") if awaits_answer else ("user",)
    return {"assistant": ("user",), SILENT: ("user",), CALL: ("tool",)}.get(kind, ())


def _shortened(end: Shape, kind: str) -> Shape:
    """Templates look at the latest messages, and at whether the user has spoken yet."""
    if kind == "user" or (kind not in INSTRUCTIONS and all(each in INSTRUCTIONS for each in end)):
        return (kind,)
    if kind in end[1:]:  # all that came since its last turn was taken, and can be forgotten
        return end[: end.index(kind, 1) + 1]
    return (*end, kind)


def _merged(turn: list[Message]) -> Message:
    if len(turn) == 1:
        return turn[0]
    parts = [part for message in turn for part in parts_of(message.get("content"))]
    return {**turn[0], "content": content.joined(parts, _BETWEEN_MERGED)}
