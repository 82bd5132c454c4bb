"""Tells which part of its reply a model is writing: its reasoning, its answer or a tool call."""

from dataclasses import dataclass, replace

from fixserve.protocol.events import Output, Reasoning, Text, ToolCall
from fixserve.protocol.paths import Body
from fixserve_patches.shared.tool_calls.channels import END, FINAL, NEXT_MESSAGE, THOUGHT_TAGS
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import ToolOptions, tool_options_of
from fixserve_patches.shared.tool_calls.reader import Piece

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
        tags = self.markup.thinking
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
        return f"\n{self.markup.thinking[1]}" if self.markup.thinking else ""

    def calls_in(self, text: str) -> int:
        """Return how many whole calls a reply with this text so far has."""
        return sum(isinstance(piece, ToolCall) for piece in self._pieces_in(text))

    def _pieces_in(self, text: str) -> list[Piece]:
        every_call = replace(self.tool_options, single=False)
        return list(self.markup.reader(self.fix_id, self.prompt_end, every_call).feed(text))

    def at_end_of(self, text: str) -> type[Output]:
        """Return the part that a reply with this text so far is in. This reads all of it."""
        pieces = self._pieces_in(text + _MORE_TEXT)
        last = pieces[-1] if pieces else None
        if not (isinstance(last, (Text, Reasoning)) and last.text.endswith(_MORE_TEXT[-2:])):
            return ToolCall
        may_be_an_unknown_call = self.tool_options.tools and not self.markup.calls
        return ToolCall if may_be_an_unknown_call and isinstance(last, Text) else type(last)
