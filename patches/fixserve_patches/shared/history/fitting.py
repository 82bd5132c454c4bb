"""Gives each message of a history the first form that its template takes at that place.

The form depends on the messages before it, so that earlier turns stay as they were and the prompt
cache keeps them. A history that the template renders whole is left as it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fixserve.protocol.openai import parts_of
from fixserve.protocol.paths import Body
from fixserve_patches.shared.history import content, reasoning
from fixserve_patches.shared.history.content import INSTRUCTIONS, Message, calls_of
from fixserve_patches.shared.history.earlier_calls import calls_as_text
from fixserve_patches.shared.history.outline import renders_whole
from fixserve_patches.shared.history.template import (
    CALL,
    CALL_WITH_NULL,
    CALL_WITH_TEXT,
    CALLS,
    CUT_CALL,
    EMPTY_REPLY,
    IN_PARTS,
    Shape,
    Template,
)

# These are inserted for a template that wants a turn where the history has none.
_FILLERS: dict[str, Message] = {
    "user": {"role": "user", "content": "Continue."},
    "assistant": {"role": "assistant", "content": "..."},
}
_AFTER_CALLS = ("tool", *INSTRUCTIONS)
_BETWEEN_MERGED = "\n\n"
_ROLES = (*INSTRUCTIONS, "user", "assistant", "tool", "function")
# For each role, the shortest history after which its message normally comes.
_BEFORE: dict[str, Shape] = {"user": (), "assistant": ("user",), "tool": ("user", CALL)}


def fitted(messages: list[Message], template: Template) -> list[Message]:
    """Return the history in a form that the template renders whole.

    If nothing has to change, the result is the same list.
    """
    if not (messages and content.is_well_formed(messages) and template.takes("user")):
        return messages
    arguments = content.arguments_in(messages)
    has_objects = bool(arguments) and type(arguments[0]) is dict
    template = replace(template, argument_type=dict if has_objects else str)
    spelt_alike = [reasoning.with_usual_field(message) for message in messages]
    result = reasoning.for_template(_in_forms_taken(spelt_alike, template), template)
    return messages if result == messages else result


def _in_forms_taken(messages: list[Message], template: Template) -> list[Message]:
    history = _History(template, messages, keeps_system=template.takes("system", "user"))
    # Some templates have a place for the system prompt only while the user has the last word.
    if history.has_system and not template.takes("system", *history.end):
        history = _History(template, messages, keeps_system=False)
    # The small samples can fail where this history does not, so the history itself decides.
    if history.messages == messages or renders_whole(messages, template):
        return messages
    return history.messages


class _History:
    """Builds the fitted `messages`, one given message at a time.

    Each of its turns is a list of messages that will be merged into one. `end` is a short shape
    that ends as the history so far does. The template is probed with that.
    """

    def __init__(self, template: Template, given: list[Message], *, keeps_system: bool) -> None:
        self._template = template
        self._keeps_system = keeps_system
        self._tool_names: dict[str, str] = {}
        self._turns: list[list[Message]] = []
        self.end: Shape = ()
        answers = [index for index, message in enumerate(given) if _is_answer(message)]
        last_answer = max(answers, default=-1)
        with_content = (index for index, message in enumerate(given) if message.get("content"))
        first = next(with_content, len(given))
        readable = [
            self._readable(message, is_later=index > first) for index, message in enumerate(given)
        ]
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
        """Return a message whose content has a type that the template reads.

        `is_later` says that it comes after the first message with content.
        """
        message = content.with_plain_parts(message)
        takes = self._template.takes
        role = message["role"]
        given = message.get("content")
        if isinstance(given, list):
            if not (given and role in _ROLES and self._takes_parts(role, is_later=is_later)):
                message = {**message, "content": content.joined(given, "\n")}
        elif given is None and not (calls_of(message) and takes("user", CALL_WITH_NULL, "tool")):
            message = {**message, "content": ""}
        return message

    def _takes_parts(self, role: str, *, is_later: bool) -> bool:
        """Return whether the template reads a list of parts in a message of this role."""
        takes = self._template.takes
        if takes(*_BEFORE.get(role, ()), role + IN_PARTS, *_completion_of(role, ())):
            return True
        if not (is_later and role in INSTRUCTIONS):
            return False
        # Gemma 4 reads the parts of every instruction but the first. One may become a user's turn.
        return (
            takes("system", role + IN_PARTS, "user")
            and takes("user", role + IN_PARTS, "assistant", "user")
            and takes("user" + IN_PARTS)
        )

    def _takes_next(self, *kinds: str) -> bool:
        """Return whether the template takes messages of these kinds after the history so far."""
        completion = _completion_of(kinds[-1], (*self.end, *kinds[:-1]))
        # `end` forgets the leading instructions after the first turn, so that turn must also
        # render without them.
        is_first_turn = kinds[0] not in INSTRUCTIONS and _has_only_instructions(self.end)
        starts = (self.end, ()) if is_first_turn else (self.end,)
        return all(self._template.takes(*start, *kinds, *completion) for start in starts)

    def _append(self, message: Message, kind: str) -> None:
        self._turns.append([message])
        self.end = _shortened(self.end, kind)

    def _merge_into_last_turn(self, message: Message) -> None:
        self._turns[-1].append(message)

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
        elif self._takes_next(EMPTY_REPLY):
            self._append(message, EMPTY_REPLY)

    def _add_instruction(self, message: Message) -> None:
        is_leading = _has_only_instructions(self.end)
        if self._keeps_system or not is_leading:
            for role in (message["role"], "system"):
                if self._takes_next(role):
                    self._append({**message, "role": role}, role)
                    return
        # A user's turn after a tool's result would end the task for templates such as Qwen's,
        # which then drop the reasoning of the turns before it.
        if self.end and (is_leading or self.end[-1] == "tool"):
            self._merge_into_last_turn(message)
        else:
            self._add_turn({**message, "role": "user"}, "user")

    def _add_result(self, message: Message) -> None:
        role = message["role"]
        if self._takes_next(role):
            name = self._tool_name_of(message)
            self._append(self._template.style.result(message, name) if name else message, role)
        elif self.end[-1:] == ("tool",):
            self._merge_into_last_turn(message)
        else:
            self._add_turn({"role": "user", "content": message["content"]}, "user")

    def _tool_name_of(self, result: Message) -> str:
        """Return the name of the tool whose call this result answers, or an empty string."""
        return self._tool_names.get(str(result.get("tool_call_id")), "")

    def _add_turn(self, message: Message, role: str) -> None:
        if self._takes_next(role) or (self.end[-1:] != (role,) and self._add_filler_before(role)):
            self._append(message, role)
        elif self._turns:
            self._merge_into_last_turn(message)
        else:
            self._append(message, role)

    def _add_filler_before(self, kind: str) -> bool:
        """Add a turn of the other side if the template then takes this kind. Return whether so."""
        other = "assistant" if kind == "user" else "user"
        if not self._takes_next(other, kind):
            return False
        self._append(_FILLERS[other], other)
        return True

    def _add_calls(self, message: Message, results: list[Message], *, is_answered: bool) -> None:
        """Add a message with tool calls, and their results.

        It `is_answered` if an assistant's message without calls comes later.
        """
        calls = calls_of(message)
        takes = self._template.takes
        if not takes("user", CALL, "tool"):
            for each in (calls_as_text(message, self._template), *results):
                self._add(each)
            return
        # gpt-oss's template drops the text beside a call once an answer has followed.
        then = ("assistant", "user") if is_answered else ()
        if message.get("content") and not takes("user", CALL_WITH_TEXT, "tool", *then):
            text, message = reasoning.text_apart_from_calls(message, self._template)
            self._add(text)
        if len(calls) > 1 and not takes("user", CALLS, "tool"):
            for single, own in _one_by_one(message, results):
                self._add_calls(single, own, is_answered=is_answered)
            return
        if self._takes_next(CALL) or self._add_filler_before(CALL):
            self._append(self._in_style(message), CALL)
        else:
            self._add(calls_as_text(message, self._template))
        for call in calls:
            self._tool_names[str(call.get("id"))] = call["function"]["name"]
        for result in results:
            name = self._tool_name_of(result)
            is_further_result = result["role"] == "tool" and self.end[-2:] == (CALL, "tool")
            if is_further_result and name:
                self._turns.append([self._template.style.result(result, name)])
            else:
                self._add(result)

    def _in_style(self, message: Message) -> Message:
        """Put a message's calls in the template's style. Cut ones stay cut if it takes them."""
        style = self._template.style
        repaired = content.with_whole_arguments(message)
        are_texts = all(type(each) is str for each in content.arguments_in([message]))
        may_stay_cut = repaired is not message and are_texts and style.arguments != "object"
        if not (may_stay_cut and self._template.takes("user", CUT_CALL, "tool")):
            message = repaired
        return {**message, "tool_calls": [style.call(call) for call in calls_of(message)]}


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not calls_of(message)


def _has_only_instructions(shape: Shape) -> bool:
    return all(kind in INSTRUCTIONS for kind in shape)


def _exchanges(messages: Sequence[Message]) -> Iterator[tuple[int, Message, list[Message]]]:
    """Yield each message with its index and, if it has tool calls, the results that follow it.

    Instructions among those results are moved after them.
    """
    index = 0
    while index < len(messages):
        end = index + 1
        if calls_of(messages[index]):
            while end < len(messages) and messages[end]["role"] in _AFTER_CALLS:
                end += 1
        following = sorted(messages[index + 1 : end], key=lambda each: each["role"] != "tool")
        yield index, messages[index], following
        index = end


def _one_by_one(message: Message, results: list[Message]) -> Iterator[tuple[Body, list[Message]]]:
    """Yield a message for each call, with its results. The last gets those that answer no call."""
    calls = calls_of(message)
    places = {str(call.get("id")): index for index, call in enumerate(calls)}
    own: list[list[Message]] = [[] for _ in calls]
    for result in results:
        own[places.get(str(result.get("tool_call_id")), -1)].append(result)
    for call, answers in zip(calls, own, strict=True):
        yield {**message, "tool_calls": [call]}, answers
        message = {"role": "assistant", "content": ""}


def _completion_of(kind: str, before: Shape) -> Shape:
    """Return the messages that make a valid history of one that ends with this kind."""
    if kind in INSTRUCTIONS:
        awaits_answer = before[-1:] in (("user",), ("tool",))
        return ("assistant", "user") if awaits_answer else ("user",)
    if kind in ("assistant", EMPTY_REPLY):
        return ("user",)
    return ("tool",) if kind == CALL else ()


def _shortened(end: Shape, kind: str) -> Shape:
    """Return `end` with one more kind, cut down to what a template looks at.

    Templates look at the latest messages, and at whether the user has spoken yet.
    """
    if kind == "user" or (kind not in INSTRUCTIONS and _has_only_instructions(end)):
        return (kind,)
    if kind in end[1:]:  # the template has taken all since this kind last came, so that can go
        return end[: end.index(kind, 1) + 1]
    return (*end, kind)


def _merged(turn: list[Message]) -> Message:
    if len(turn) == 1:
        return turn[0]
    parts = [part for message in turn for part in parts_of(message.get("content"))]
    return {**turn[0], "content": content.joined(parts, _BETWEEN_MERGED)}
