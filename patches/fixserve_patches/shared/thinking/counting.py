"""Counts the tokens of a reply's reasoning inside a server, and adds them to its usage."""

from collections.abc import Iterator

from fixserve import Chunk, Exchange, ReplyEditor, attached
from fixserve.protocol.openai import wants_usage, with_reasoning_tokens
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts


class ReasoningCounter(ReplyEditor):
    """Counts the tokens of the thought that a reply begins with, and of the tags around that."""

    def __init__(self) -> None:
        self._count = 0
        # These are the tags, for as long as the thought is not known to be over.
        self._tags: tuple[str, str] | None = None
        self._is_open = False
        self._text = ""

    @property
    def is_counting(self) -> bool:
        """Return whether the next token may belong to the reasoning."""
        return self._tags is not None

    def begin(self, parts: ReplyParts) -> None:
        """Start with a reply."""
        self._count = 0
        self._tags = parts.thought_tags
        self._is_open = parts.starts_in_a_thought
        self._text = ""

    def add(self, text: str) -> None:
        """Take the text of the next token, with any tag in it spelt out."""
        if self._tags is None:
            return
        opening, closing = self._tags
        self._count += 1
        self._text += text
        if not self._is_open:
            start = self._text.lstrip()
            self._is_open = start.startswith(opening)
            if not (self._is_open or opening.startswith(start)):
                self._tags = None
        elif closing in self._text:
            self._tags = None
        else:
            self._text = self._text[-len(closing) :]

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        if chunk.mentions(b'"completion_tokens"'):
            count = self._count if self._is_open else 0
            chunk = chunk.edited(lambda reply: with_reasoning_tokens(reply, count))
        yield chunk


def reasoning_counter(exchange: Exchange) -> ReasoningCounter:
    """Return the counter of a request."""
    return attached(exchange, "reasoning_counter", ReasoningCounter)


def report_reasoning_tokens(exchange: Exchange) -> ReplyEditor | None:
    """Return the editor that puts the count into a chat completion. This is a reply hook."""
    request = exchange.request
    has_usage = not request.streams or wants_usage(request.body)
    is_chat_completion = request.path.endswith("/chat/completions")
    return reasoning_counter(exchange) if is_chat_completion and has_usage else None
