"""Follows the Markdown of a reply, to tell what kind of text stands before a tool call."""

import re
from dataclasses import dataclass, replace

# Of a longer line, only this much of each end is kept.
_LINE_END = 200
_LIST_MARKER = r"(?:[-*+]|\d+[.)])[ \t]"
_LIST_ITEM = re.compile(rf"[ \t]*{_LIST_MARKER}")
_OPENING_FENCE = re.compile(rf"[ \t>]*(?:{_LIST_MARKER}[ \t]*)?(`{{3,}}|~{{3,}})([^`~]*)")
# As in "Like so: ```", or "like so ```python".
_FENCE_AFTER_TEXT = re.compile(r"[^`]*(?:(?<=:) ?(```+)\w*|(```+)\w+)")
# As in "``` opens a block", where the name of a language would be.
_SENTENCE_AFTER_FENCE = re.compile(r"[\s,.;]+[^\s=]+\s+[^=]+")
_BACKTICKS = re.compile("`+")
_CODE_INDENT = 4


@dataclass(frozen=True)
class Fence:
    """The backticks or tildes that opened a code block.

    Models also open and close blocks at the end of a line of text, where the same marks may be
    just a part of that text. After such a line the block is not certain to be open.
    """

    marks: str
    is_certain: bool = True
    is_quoted: bool = False


class Prose:
    """Describes the place at the end of the text that has been added so far."""

    def __init__(self) -> None:
        self.line = ""
        self.is_blank = True
        self.is_line_blank = True
        self._previous_line = ""
        self._fence_before_line: Fence | None = None
        self._is_in_a_list = False

    def add(self, text: str) -> None:
        first, *others = text.split("\n")
        self._extend_line(first)
        for line in others:
            self._end_line()
            self._extend_line(line)

    @property
    def fence(self) -> Fence | None:
        """The fence of the code block that is open here, if the line were to end now."""
        fence = self._fence_before_line
        line = self.line.rstrip()
        if fence is None or (fence.is_quoted and not self.is_quoted):
            return _fence_opened_by(line)
        if line.endswith(fence.marks):
            unindented = line.lstrip(" \t>") if fence.is_quoted else line.lstrip()
            stands_alone = not unindented.strip(line[-1])
            return None if stands_alone else replace(fence, is_certain=False)
        if not fence.is_certain:
            return _fence_opened_by(line) or fence
        return fence

    @property
    def is_in_a_code_block(self) -> bool:
        fence = self.fence
        return fence is not None and fence.is_certain

    @property
    def is_quoted(self) -> bool:
        return self.line.lstrip().startswith(">")

    @property
    def is_indented_as_code(self) -> bool:
        """Return whether the line is the start of an indented code block."""
        if self.is_blank or not self.is_line_blank or self._is_in_a_list:
            return False
        is_indented = len(self.line.expandtabs(_CODE_INDENT)) >= _CODE_INDENT
        return is_indented and not self._previous_line.strip()

    @property
    def open_backticks(self) -> str:
        """The backticks on this line that opened a code span and have not been matched."""
        opened = ""
        for run in _BACKTICKS.findall(self.line):
            if not opened:
                opened = run
            elif run == opened:
                opened = ""
        return opened

    def _extend_line(self, text: str) -> None:
        self.line += text
        if len(self.line) > 2 * _LINE_END:
            self.line = self.line[:_LINE_END] + self.line[-_LINE_END:]
        if text.strip():
            self.is_blank = False
            self.is_line_blank = False

    def _end_line(self) -> None:
        fence = self.fence
        if not self.is_line_blank:
            goes_on_in_a_list = self._is_in_a_list and self.line[0].isspace()
            self._is_in_a_list = goes_on_in_a_list or bool(_LIST_ITEM.match(self.line))
        elif fence and not fence.is_certain and _fence_opened_by(self._previous_line) == fence:
            fence = None  # No code follows the marks, so they only ended a sentence.
        self._fence_before_line = fence
        self._previous_line = self.line.rstrip()
        self.line = ""
        self.is_line_blank = True


def _fence_opened_by(line: str) -> Fence | None:
    if "```" not in line and "~~~" not in line:
        return None
    is_quoted = line.lstrip().startswith(">")
    if found := _OPENING_FENCE.fullmatch(line):
        if _SENTENCE_AFTER_FENCE.fullmatch(found[2]):
            return None
        return Fence(found[1], is_quoted=is_quoted)
    if found := _FENCE_AFTER_TEXT.fullmatch(line):
        return Fence(found[1] or found[2], is_certain=False, is_quoted=is_quoted)
    return None
