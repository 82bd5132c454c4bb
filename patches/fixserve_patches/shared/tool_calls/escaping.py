"""The ways in which templates keep a value's own markup apart from the tags around it."""

import re
from enum import Enum, auto

CDATA = "<![CDATA["
CDATA_END = "]]>"
# A template shows its way when it writes this value.
PROBE = "<|probe|>&\n"
_SPACE_IN_A_TOKEN = re.compile(r"(?<=<) (?=\|\w+\|>)")
_START_OF_A_SPLIT_TOKEN = re.compile(r"<( (\|\w*\|?)?)?\Z")


class Escaping(Enum):
    """A value stands as it is, in a CDATA section, or with a space in each control token."""

    NONE = auto()
    CDATA = auto()
    SPLIT_TOKENS = auto()

    @staticmethod
    def shown_by(written: str) -> "Escaping":
        """Return the way of a template that has written a call with `PROBE` like this."""
        if CDATA in written:
            return Escaping.CDATA
        return Escaping.SPLIT_TOKENS if _SPACE_IN_A_TOKEN.search(written) else Escaping.NONE

    def undone(self, written: str) -> str:
        """Return the value that a model means by this text."""
        if self is Escaping.SPLIT_TOKENS:
            return _SPACE_IN_A_TOKEN.sub("", written)
        is_wrapped = written.startswith(CDATA) and written.endswith(CDATA_END)
        return (
            written[len(CDATA) : -len(CDATA_END)]
            if self is Escaping.CDATA and is_wrapped
            else written
        )

    def certain_start(self, written: str) -> str:
        """Return as much of the value as is certain, of a text that goes on."""
        if self is Escaping.SPLIT_TOKENS:
            return self.undone(_START_OF_A_SPLIT_TOKEN.sub("", written))
        if self is Escaping.CDATA:
            return (
                "" if CDATA.startswith(written) else written.removeprefix(CDATA).rstrip(CDATA_END)
            )
        return written
