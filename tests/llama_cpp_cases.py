"""Reads the replies, and what each is expected to mean, from llama.cpp's tests/test-chat.cpp.

It follows only as much C++ as those cases need: strings, lists, calls, variables and loops.
"""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath

_TOKEN = re.compile(
    r'R"(?P<mark>[^("]*)\(.*?\)(?P=mark)"|"(?:[^"\\]|\\.)*"|\'(?:[^\'\\]|\\.)\''
    r"|//[^\n]*|/\*.*?\*/|[\w:]*\w|==|\S",
    re.S,
)
_OPENING = {"(": ")", "{": "}"}
_SHARED_CASES = "test_lfm2_parser"


@dataclass
class Message:
    """An assistant's message. Each call is a name and the JSON of its arguments."""

    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)


@dataclass
class Case:
    """A `reply` under a template. `settings` has the argument of each method that it calls."""

    template: str
    reply: str
    settings: dict

    @property
    def expected(self):
        given = self.settings.get("expect", Message())
        return Message(
            self.settings.get("expect_content", given.content),
            self.settings.get("expect_reasoning", given.reasoning),
            [call[:2] for call in self.settings.get("expect_tool_calls", given.calls)],
        )


def _message(content, reasoning="", name="", arguments="", identifier=""):
    return Message(content, reasoning, [[name, arguments]] if name else [])


_KNOWN = {
    "true": True,
    "false": False,
    "detailed_debug": False,
    "std::string": str,
    "peg_tester": lambda path, *_: PurePath(path).stem,
    "simple_assist_msg": _message,
    "message_with_tool_calls": lambda name, arguments: _message("", "", name, arguments),
    "message_with_tool_calls_and_reasoning": lambda name, arguments, reasoning: _message(
        "", reasoning, name, arguments
    ),
    "message_with_reasoning_content_and_multiple_tool_calls": lambda reasoning, content, calls: (
        Message(content, reasoning, calls)
    ),
    "message_with_content_and_tool_call": lambda content, *call: _message(content, "", *call),
    "message_with_reasoning_and_tool_call": lambda *parts: _message("", *parts),
}


class _UnreadableError(Exception):
    """The source has more C++ here than this module follows."""


class Source:
    """The `cases` of a test file. `unread` counts those that could not be followed."""

    def __init__(self, text):
        tokens = (match[0] for match in _TOKEN.finditer(text))
        self._tokens = [token for token in tokens if not token.startswith(("//", "/*"))]
        self._place = 0
        self._names = dict(_KNOWN)
        self._shared_cases = (0, 0)
        self.cases = []
        self.unread = 0
        self._run(0, len(self._tokens))

    def _run(self, start, end):
        self._place = start
        while self._place < end:
            place = self._place
            with suppress(_UnreadableError):
                self._statement()
            self._place = max(self._place, place + 1)

    def _statement(self):
        first, second, third = [*self._tokens[self._place : self._place + 3], "", ""][:3]
        if (second, third) == (".", "test"):
            self._case(first)
        elif first == "for":
            self._loop()
        elif (first, second) == ("void", _SHARED_CASES):
            start = self._end_of(self._place + 2)
            self._place = self._end_of(start)
            self._shared_cases = (start, self._place)
        elif first == _SHARED_CASES:
            self._place += 2
            self._names["template_path"] = self._expression()
            after = self._place
            self._run(*self._shared_cases)
            self._place = after
        elif first == "common_chat_tool" and third == "{":
            self._place += 2
            self._names[second] = self._expression()
        elif second == "=":
            self._place += 2
            self._names.pop(first, None)
            self._names[first] = self._expression()

    def _loop(self):
        """Run a loop over a list that is written out. Any other is read as plain statements."""
        body = self._end_of(self._place + 1)
        head = self._tokens[self._place : body]
        if ":" not in head or head[head.index(":") + 1] != "{":
            return
        name = head[head.index(":") - 1]
        self._place += head.index(":") + 1
        end = self._end_of(body)
        for value in self._expression():
            self._names[name] = value
            self._run(body, end)

    def _case(self, tester):
        self._place += 1
        settings = {}
        while self._takes("."):
            method = self._tokens[self._place]
            end = self._end_of(self._place + 1)
            self._place += 2
            try:
                settings[method] = next(iter(self._list(")")), True)
            except _UnreadableError:
                settings[method] = None
            self._place = end
        needed = (value for name, value in settings.items() if name != "messages")
        if None in needed or tester not in self._names:
            self.unread += 1
        else:
            self.cases.append(Case(self._names[tester], settings["test"], settings))

    def _expression(self):
        value = self._term()
        while self._takes("+"):
            value = value + self._term()
        if self._takes("=="):
            value = value == self._term()
        if self._takes("?"):
            if_true = self._expression()
            self._takes(":")
            if_false = self._expression()
            return if_true if value else if_false
        return value

    def _term(self):
        token = self._tokens[self._place]
        if _is_string(token):
            parts = []
            while _is_string(self._tokens[self._place]):
                parts.append(_text_of(self._tokens[self._place]))
                self._place += 1
            return "".join(parts)
        self._place += 1
        if token == "{":
            return self._list("}")
        if token.isdigit():
            return int(token)
        if token.isupper() and token.startswith("COMMON_"):
            return token
        if token not in self._names:
            raise _UnreadableError
        return self._names[token](*self._list(")")) if self._takes("(") else self._names[token]

    def _list(self, closing):
        values = []
        while not self._takes(closing):
            values.append(self._expression())
            self._takes(",")
        return values

    def _takes(self, token):
        is_there = self._tokens[self._place] == token
        self._place += is_there
        return is_there

    def _end_of(self, start):
        """Return the place after the bracket that closes the one at `start`."""
        opening = self._tokens[start]
        depth = 0
        for place in range(start, len(self._tokens)):
            if self._tokens[place] == opening:
                depth += 1
            elif self._tokens[place] == _OPENING[opening]:
                depth -= 1
            if depth == 0:
                return place + 1
        raise _UnreadableError


def _is_string(token):
    return token.startswith(('"', 'R"'))


def _text_of(token):
    if token.startswith("R"):
        return token[token.index("(") + 1 : token.rindex(")")]
    # An escape such as \xe2 stands for one byte, and one such as \u2019 for a character.
    as_bytes = re.sub(r"\\\\|\\u[0-9a-fA-F]{4}|[^\0-\x7f]", _in_bytes, token)
    return ast.literal_eval(f"b{as_bytes}").decode()


def _in_bytes(match):
    character = ast.literal_eval(f'"{match[0]}"')
    return "".join(f"\\x{byte:02x}" for byte in character.encode())
