"""Follows Markdown as far as it takes to know whether a call is only being shown."""

import re

_PIECE = re.compile(r"\n|`|~|[ \t]+|[^\n`~]+")
_FENCE, _INDENT = 3, 4


class Prose:
    def __init__(self) -> None:
        self._fence = ""
        self._run = ""
        self._run_leads = False
        self._span = ""
        self._indent = 0
        self._is_quoted = self._may_close = False
        self.is_blank = self.is_line_blank = True

    @property
    def is_fenced(self) -> bool:
        return bool(self._fence)

    def shows_only(self) -> bool:
        """Whether what comes next is in code or in a quotation."""
        self._end_run()
        is_indented = self.is_line_blank and self._indent >= _INDENT and not self.is_blank
        return bool(self._fence or self._span or self._is_quoted or is_indented)

    def add(self, text: str) -> None:
        for piece in _PIECE.findall(text):
            if self._run and piece != self._run[0]:
                self._end_run()
            if piece == "\n":
                self._fence = "" if self._may_close else self._fence
                self._span, self._indent, self.is_line_blank = "", 0, True
                self._is_quoted = self._may_close = False
            elif piece.isspace():
                self._indent += len(piece.expandtabs(_INDENT))
            else:
                self._is_quoted |= self.is_line_blank and piece.startswith(">")
                if piece in "`~":
                    self._run_leads = self._run_leads if self._run else self.is_line_blank
                    self._run = (self._run + piece)[:99]
                self.is_blank = self.is_line_blank = self._may_close = False

    def _end_run(self) -> None:
        run, self._run = self._run, ""
        if self._fence and run.startswith(self._fence):
            # Models also close a block at the end of its last line.
            self._fence, self._may_close = "" if self._run_leads else self._fence, True
        elif not (self._fence or self._span) and len(run) >= _FENCE:
            self._fence = run
        elif not self._fence and run.startswith("`") and self._span in ("", run):
            self._span = "" if self._span else run
