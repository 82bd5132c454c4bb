"""Keeps a tool's result text, even where it spells a control token.

A break is put inside each such spelling, so that the tokenizer does not know it. The break's own
tokens are then taken out again, and those that are left spell the result as it was.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence

from fixserve.protocol.openai import parts_of
from fixserve_patches.shared.history import content
from fixserve_patches.shared.history.content import Message

# Unicode reserves these for a program's own use, so no text has them and no token joins them.
BREAK = "\U0010fffe\U0010ffff"
# A template that prints a result as JSON may escape the break.
_ESCAPED_BREAK = r"\udbff\udffe\udbff\udfff"
_ROLES = ("tool", "function")
_TAG = re.compile(r"<[^<>\n]{1,80}>|\[[^\[\]\n]{1,80}\]")


class ControlTokens:
    """The spellings of a model's control tokens.

    Those are its `special` tokens, and the other `added` ones that are tags of its template.
    """

    def __init__(self, special: Iterable[str], added: Iterable[str], template: str) -> None:
        in_template = set(_TAG.findall(template))
        self._spellings = {text for text in special if len(text) > 1 and not text.isspace()}
        self._spellings.update(in_template.intersection(added))
        # A model may have thousands of tags, and a set is quicker than a pattern for those.
        others = sorted(re.escape(text) for text in self._spellings if not _TAG.fullmatch(text))
        self._candidates = re.compile("|".join([*others, _TAG.pattern]))

    def broken(self, messages: list[Message]) -> list[Message]:
        """Return a history with breaks in its tools' results, or the same list if none is due."""
        changed = [
            _with_texts_changed(each, self._broken_text) if each["role"] in _ROLES else each
            for each in messages
        ]
        return messages if changed == messages else changed

    def _broken_text(self, text: str) -> str:
        def broken(found: re.Match[str]) -> str:
            spelling = found[0]
            if spelling in self._spellings:
                return _with_a_break(spelling)
            return spelling[0] + self._candidates.sub(broken, spelling[1:])  # as in ["<s>"]

        return self._candidates.sub(broken, text)


def _with_a_break(spelling: str) -> str:
    """Put the break before the first letter, where a tokenizer would cut the text anyway."""
    place = next((index for index, letter in enumerate(spelling) if letter.isalnum()), 1) or 1
    return spelling[:place] + BREAK + spelling[place:]


def tags_in(text: str) -> set[str]:
    """Return all that looks like a control token in a text, for one who has no vocabulary."""
    tags = set(_TAG.findall(text))
    return tags.union(*(tags_in(tag[1:]) for tag in tags))


def results_in(messages: Iterable[Message]) -> list[str]:
    """Return the texts of a history's tool results."""
    results = (message for message in messages if message["role"] in _ROLES)
    parts = (part for result in results for part in parts_of(result.get("content")))
    return [text for text in map(content.text_in, parts) if text]


def with_breaks_replaced(messages: list[Message], text: str) -> list[Message]:
    """Return a history with this text in the place of each break."""
    return [_with_texts_changed(each, lambda own: own.replace(BREAK, text)) for each in messages]


def _with_texts_changed(message: Message, change: Callable[[str], str]) -> Message:
    given = message.get("content")
    if not given:
        return message
    if isinstance(given, str):
        return {**message, "content": change(given)}
    texts = ((part, content.text_in(part)) for part in given)
    parts = [content.with_text(part, change(text)) if text else part for part, text in texts]
    return {**message, "content": parts}


def unescaped(prompt: str) -> str:
    """Return a prompt with its breaks as they were put in, whatever the template has done."""
    return prompt.replace(_ESCAPED_BREAK, BREAK)


def tokens_of_a_break(tokenize: Callable[[str], Sequence[int]]) -> list[int]:
    """Return the tokens that a break has between two characters."""
    before = tokenize("<")
    tokens = tokenize(f"<{BREAK}|")
    return list(tokens[len(before) : -1])


def places_of_breaks(tokens: Sequence[int], of_a_break: list[int]) -> Collection[int]:
    """Return the indexes of all the tokens that belong to a break."""
    size = len(of_a_break)
    firsts = (index for index, token in enumerate(tokens) if size and token == of_a_break[0])
    starts = (index for index in firsts if list(tokens[index : index + size]) == of_a_break)
    return {start + offset for start in starts for offset in range(size)}


def without_breaks(tokens: Sequence[int], of_a_break: list[int]) -> list[int]:
    """Return a prompt's tokens without those of its breaks."""
    places = places_of_breaks(tokens, of_a_break)
    return [token for index, token in enumerate(tokens) if index not in places]
