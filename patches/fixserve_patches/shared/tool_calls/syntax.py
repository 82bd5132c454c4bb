"""The syntaxes of tool calls that are learnt from a template, and Python's own."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any, Protocol

from fixserve_patches.shared.tool_calls.arguments import typed

Pattern = re.Pattern[str]
Schemas = dict[str, Any]
_JSON = json.JSONDecoder(parse_constant=int)
NAME = r"(?P<name>[\w.:/-]+?)"


@dataclass(frozen=True)
class ParsedCall:
    """A tool call as it was read from a reply, with its arguments parsed."""

    name: str
    arguments: dict[str, Any]
    id: str = ""


# Some calls, and the place after them. A reader raises ValueError where the text has none.
Read = tuple[list[ParsedCall], int]


class Syntax(Protocol):
    """Reads a run of calls, which begins with `opening`, from a place in a text."""

    @property
    def opening(self) -> str: ...
    def read(self, text: str, start: int, schemas: Schemas) -> Read: ...


def _expect(pattern: Pattern, text: str, start: int) -> re.Match[str]:
    found = pattern.match(text, start)
    if found is None:
        raise ValueError("no call")
    return found


def _call(name: object, arguments: object) -> ParsedCall:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("no call")
    return ParsedCall(name, arguments)


@dataclass(frozen=True)
class Framed:
    """Calls between fixed texts. `first` and `following` lead up to a call's body."""

    opening: str
    first: Pattern
    following: Pattern | None
    closing: Pattern

    def read(self, text: str, start: int, schemas: Schemas) -> Read:
        calls: list[ParsedCall] = []
        head = _expect(self.first, text, start)
        while True:
            found, end = self.body(text, head, schemas)
            calls += found
            next_head = self.following.match(text, end) if self.following else None
            if next_head is None:
                return calls, _expect(self.closing, text, end).end()
            head = next_head

    def body(self, text: str, head: re.Match[str], schemas: Schemas) -> Read:
        """Read the body after a head. Here it is the arguments alone, as JSON."""
        arguments, end = _JSON.raw_decode(text, head.end())
        return [_call(head["name"], arguments)], end


@dataclass(frozen=True)
class WholeJson(Framed):
    """The body is an object with the name and the arguments, or a list of such objects.

    With no `name_key`, an object's one key is the name.
    """

    name_key: str
    arguments_key: str

    def body(self, text: str, head: re.Match[str], schemas: Schemas) -> Read:
        value, end = _JSON.raw_decode(text, head.end())
        entries = value if isinstance(value, list) and value else [value]
        return [self._call(entry) for entry in entries], end

    def _call(self, value: Any) -> ParsedCall:
        if not (isinstance(value, dict) and value):
            raise ValueError("no call")
        if not self.name_key:
            name = next(iter(value))
            return _call(name, value[name])
        arguments = value.get(self.arguments_key, value.get("arguments"))
        return _call(value.get(self.name_key), arguments)


@dataclass(frozen=True)
class Tagged(Framed):
    """Each argument stands between tags, as plain text. `end` is the tag after the last."""

    key: Pattern
    value_end: Pattern
    end: Pattern

    def body(self, text: str, head: re.Match[str], schemas: Schemas) -> Read:
        arguments = {}
        place = head.end()
        while key := self.key.match(text, place):
            after = self.value_end.search(text, key.end())
            if after is None:
                raise ValueError("no call")
            value = text[key.end() : after.start()]
            arguments[key["key"]] = typed(value, schemas.get(head["name"]), key["key"])
            place = after.end()
        _expect(self.end, text, place)
        return [ParsedCall(head["name"], arguments)], place


class Pythonic:
    """Calls written as `<|tool_call_start|>[NAME(key="text")]<|tool_call_end|>`."""

    opening = "<|tool_call_start|>"
    closing = "<|tool_call_end|>"

    def read(self, text: str, start: int, schemas: Schemas) -> Read:
        end = text.index(self.closing, start)
        source = text[start + len(self.opening) : end].strip()
        try:
            listed: Any = ast.parse(source, mode="eval").body
            return [self._call(node) for node in listed.elts], end + len(self.closing)
        except (SyntaxError, AttributeError, TypeError, MemoryError):
            raise ValueError("no call") from None

    def _call(self, node: Any) -> ParsedCall:
        if node.args:
            raise ValueError("no call")
        arguments = {each.arg: _literal(each.value) for each in node.keywords}
        return _call(ast.unparse(node.func), json.loads(json.dumps(arguments)))


class _JsonWords(ast.NodeTransformer):
    """Turns the names `true`, `false` and `null` into their values."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonWords().visit(node))
