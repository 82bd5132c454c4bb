"""Builds a grammar in llguidance's Lark, for one vocabulary."""

import json
import re
from typing import Any

from fixserve_patches.shared.constraints.relaxing import json_rule
from fixserve_patches.shared.tool_calls.learning import TAG

SPACE = "SPACE?"
# Otherwise a text that the grammar prescribes could be written with only one choice of tokens.
_ANY_SPELLING = '%llguidance {"no_forcing": true}'
_PIECE = re.compile(rf"({TAG.pattern}|\s+)")


def special_token(vocabulary: Any, text: str) -> int | None:
    """llguidance matches no text against such a token, so a grammar has to name it."""
    tokens = vocabulary.tokenize_str(text, parse_special=True)
    return tokens[0] if len(tokens) == 1 and vocabulary.is_special_token(tokens[0]) else None


def quoted(text: str) -> str:
    return json.dumps(text) if text else ""


class Lark:
    def __init__(self, vocabulary: Any) -> None:
        self._vocabulary = vocabulary
        self._rules: dict[str, str] = {}

    def text(self, start: str) -> str:
        rules = (f"{name}{body}" for body, name in self._rules.items())
        return "\n".join(
            [_ANY_SPELLING, f"start: {start}", *rules, r"SPACE: /[ \n]{1,4}/", "TEXT: /(?s:.*)/"]
        )

    def _rule(self, body: str, attributes: str = "") -> str:
        return self._rules.setdefault(f"{attributes}: {body}", f"rule_{len(self._rules)}")

    def json(self, schema: Any) -> str:
        return self._rule(json_rule(schema))

    def markup(self, text: str) -> str:
        """Space in it is the model's choice."""
        parts = []
        for piece in filter(None, _PIECE.split(text)):
            token = special_token(self._vocabulary, piece) if TAG.fullmatch(piece) else None
            parts.append(
                SPACE if piece.isspace() else quoted(piece) if token is None else f"<[{token}]>"
            )
        return " ".join(parts)

    def through(self, mark: str) -> str:
        """Any text, up to the end of the first such mark."""
        if (tag := TAG.match(mark)) and special_token(self._vocabulary, tag[0]) is not None:
            return f"TEXT {self.markup(mark)}"
        return self._rule(f"TEXT {quoted(mark)}", "[lazy]")
