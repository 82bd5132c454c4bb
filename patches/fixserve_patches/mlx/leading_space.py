"""Puts back the whitespace that the MLX servers drop at the start of a reply.

After a prefill it belongs to the text: "It" goes on with " is".
"""

from collections.abc import Iterator
from typing import Any

from fixserve import Chunk, Exchange, ReplyEditor, attached
from fixserve.protocol.paths import Body, at, replaced
from fixserve.protocol.translation import PREFILL

# The whitespace that a reply begins with is looked for in this many tokens.
_FIRST_TOKENS = 32


class LeadingSpace(ReplyEditor):
    """Gives a reply's text the start that its tokens have."""

    def __init__(self) -> None:
        self._tokenizer: Any = None
        self._tokens: list[int] = []
        # This is the whitespace that the client has, or None once it has more than that.
        self._sent: str | None = ""

    def note_token(self, tokenizer: Any, token: int) -> None:
        """Take note of the reply's next token."""
        self._tokenizer = tokenizer
        if len(self._tokens) < _FIRST_TOKENS:
            self._tokens.append(token)

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        yield chunk.edited(self._with_space) if self._tokens and self._sent is not None else chunk

    def _with_space(self, reply: Body) -> Body:
        place = ("choices", 0, "message" if at(reply, ("choices", 0, "message")) else "delta")
        text = at(reply, (*place, "content"))
        sent = self._sent or ""
        if not (isinstance(text, str) and text.strip()):
            self._sent = sent + (text or "")
            return reply
        self._sent = None
        missing = self._written_space()[len(sent) :]
        if len(missing) <= len(_space_before(text)):
            return reply
        mended: Body = replaced(reply, (*place, "content"), missing + text.lstrip())
        return mended

    def _written_space(self) -> str:
        """Decode the first tokens after another, since a tokenizer drops a first space too."""
        before = self._tokenizer.encode("a", add_special_tokens=False)
        text: str = self._tokenizer.decode([*before, *self._tokens])
        return _space_before(text.removeprefix(self._tokenizer.decode(before)))


def _space_before(text: str) -> str:
    return text.removesuffix(text.lstrip())


def leading_space(exchange: Exchange | None) -> LeadingSpace | None:
    """Return the editor of a request that has a prefill. The server's fix gives it the tokens."""
    if exchange is None or not exchange.request.body.get(PREFILL):
        return None
    return attached(exchange, "leading_space", LeadingSpace)
