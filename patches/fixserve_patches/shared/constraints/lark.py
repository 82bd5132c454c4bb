"""Builds a grammar in llguidance's Lark, for one vocabulary."""

import json
import re
from typing import Any

from fixserve_patches.shared.constraints.relaxing import json_rule
from fixserve_patches.shared.tool_calls.forms import TAG

SPACE = "SPACE?"
# Otherwise a text that the grammar prescribes could be written with only one choice of tokens.
_ANY_SPELLING = '%llguidance {"no_forcing": true}'
_PIECE = re.compile(rf"({TAG.pattern}|\s+)")


def special_token(vocabulary: Any, text: str) -> int | None:
    """Return the id of the special token that this text is, or None.

    llguidance matches no text against such a token, so a grammar has to name it by its id.
    """
    tokens = vocabulary.tokenize_str(text, parse_special=True)
    return tokens[0] if len(tokens) == 1 and vocabulary.is_special_token(tokens[0]) else None


def quoted(text: str) -> str:
    """Return a Lark literal, or nothing for an empty text."""
    return json.dumps(text) if text else ""


class Lark:
    """Collects the rules of one grammar. Most methods return an expression to use in a rule."""

    def __init__(self, vocabulary: Any) -> None:
        self._vocabulary = vocabulary
        self._rules: dict[str, str] = {}

    def text(self, start: str) -> str:
        """Return the whole grammar, with this expression as its start rule."""
        lines = [_ANY_SPELLING, f"start: {start}"]
        lines += [f"{name}{body}" for body, name in self._rules.items()]
        lines += [r"SPACE: /[ \n]{1,4}/", "TEXT: /(?s:.*)/"]
        return "\n".join(lines)

    def _rule(self, body: str, attributes: str = "") -> str:
        """Return the name of the rule with this body, and add it if it is new."""
        return self._rules.setdefault(f"{attributes}: {body}", f"rule_{len(self._rules)}")

    def json(self, schema: Any) -> str:
        """Match JSON that fits a schema."""
        return self._rule(json_rule(schema))

    def markup(self, text: str) -> str:
        """Match fixed markup. The model chooses the whitespace in it."""
        return " ".join(self._piece(piece) for piece in _PIECE.split(text) if piece)

    def _piece(self, piece: str) -> str:
        if piece.isspace():
            return SPACE
        token = special_token(self._vocabulary, piece) if TAG.fullmatch(piece) else None
        return quoted(piece) if token is None else f"<[{token}]>"

    def through(self, mark: str) -> str:
        """Match any text, up to the end of the first occurrence of a mark."""
        tag = TAG.match(mark)
        if tag and special_token(self._vocabulary, tag[0]) is not None:
            return f"TEXT {self.markup(mark)}"
        return self._rule(f"TEXT {quoted(mark)}", "[lazy]")
