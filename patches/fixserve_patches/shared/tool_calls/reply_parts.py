"""Tells which part of its reply a model is writing: its reasoning, its answer or a tool call."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fixserve.protocol.events import Output, Reasoning, Text, ToolCall
from fixserve.protocol.paths import Body
from fixserve_patches.shared.tool_calls.channels import END, FINAL, NEXT_MESSAGE, THOUGHT_TAGS
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import ToolOptions, tool_options_of
from fixserve_patches.shared.tool_calls.reader import Piece, Reader

# A reader passes this on at once, unless it is inside a call.
_MORE_TEXT = " and so on"


@dataclass(frozen=True)
class ReplyParts:
    """The markup of one reply, which follows a prompt with this ending."""

    fix_id: str
    markup: Markup
    prompt_end: str
    tool_options: ToolOptions

    @staticmethod
    def of(fix_id: str, markup: Markup, prompt_end: str, request: Body) -> "ReplyParts":
        """Return the parts of the reply to a request."""
        return ReplyParts(fix_id, markup, prompt_end, tool_options_of(request))

    @property
    def thought_tags(self) -> tuple[str, str] | None:
        """The tags around the reasoning, or None if this reply can have none."""
        if self.markup.has_channels:
            return THOUGHT_TAGS
        tags = self.markup.thinking_after(self.prompt_end)
        return None if tags and self.prompt_end.rstrip().endswith(tags[1]) else tags

    @property
    def starts_in_a_thought(self) -> bool:
        """Return whether the prompt has opened the reasoning."""
        return self.markup.is_reasoning_after(self.prompt_end)

    @property
    def closing(self) -> str:
        """The text with which the model would end a thought. With tools, a call may come next."""
        if self.markup.has_channels:
            return END + NEXT_MESSAGE + ("" if self.tool_options.tools else FINAL)
        tags = self.markup.thinking_after(self.prompt_end)
        return f"\n{tags[1]}" if tags else ""

    def is_inside_one_call(self, text: str, earlier: str) -> bool:
        """Return whether a reply with this text is in a call that it was in when it was shorter."""
        return self.at_end_of(text) is ToolCall and self._calls_in(text) == self._calls_in(earlier)

    def at_end_of(self, text: str) -> type[Output]:
        """Return the part that a reply with this text so far is in. This reads all of it."""
        reader = self._reader()
        last = next(reversed(list(reader.feed(text + _MORE_TEXT))), None)
        if not (isinstance(last, (Text, Reasoning)) and last.text.endswith(_MORE_TEXT[-2:])):
            # Text after a whole call is held too, as long as it may be more of that call.
            rest = _text_after_calls(reader.finish(is_cut=True))
            return ToolCall if rest is None else replace(self, prompt_end="").at_end_of(rest)
        if isinstance(last, Reasoning):
            return Reasoning
        return ToolCall if self.tool_options.tools and not self.markup.calls else Text

    def _calls_in(self, text: str) -> int:
        reader = self._reader()
        pieces = [*reader.feed(text), *reader.finish(is_cut=True)]
        return sum(isinstance(piece, ToolCall) for piece in pieces)

    def _reader(self) -> Reader:
        every_call = replace(self.tool_options, single=False)
        return self.markup.reader(self.fix_id, self.prompt_end, every_call)


def _text_after_calls(pieces: Iterable[Piece]) -> str | None:
    """Return the text that follows the last call, or None if there is no call."""
    texts: list[str] | None = None
    for piece in pieces:
        if isinstance(piece, ToolCall):
            texts = []
        elif isinstance(piece, Text) and texts is not None:
            texts.append(piece.text)
    return None if texts is None else "".join(texts)
