"""Knows which of a context's KV cache can be computed again from `Llama.input_ids`.

Only what went through `Llama.eval`, under today's adapters, can. All else is *opaque*: an image or
a sound that a chat handler has read, a state that a program has loaded or edited itself, and tokens
that were read under other adapters. No fix may save an opaque cache, or compute it again.
"""

import secrets
from typing import Any, Literal, NamedTuple, TypedDict

from fixserve_patches.llama_cpp.adapter.memory import Memory, set_token_count
from fixserve_patches.llama_cpp.adapter.upstream import Llama, sees_images
from fixserve_patches.llama_cpp.adapter.weights import Weights

Kind = Literal["media", "other weights", "unknown"]


class Span(NamedTuple):
    """The opaque positions from `start` to `stop`.

    `length` is what llama.cpp reports with the cache at `stop`. It is less after an image with
    M-RoPE, all of whose tokens have the same position in time.
    """

    start: int
    stop: int
    length: int
    kind: Kind


class SavedContents(TypedDict):
    """The contents of a saved state, as plain values, so that its pickle loads without fixserve."""

    weights: str
    spans: list[tuple[Any, ...]]


def only_tokens(weights: Weights) -> SavedContents:
    """Return the contents of a state that its tokens alone give, under today's adapters."""
    return SavedContents(weights=weights.key, spans=[])


class _Checkpoint(NamedTuple):
    position: int
    length: int
    state: bytes


class Contents:
    """The opaque `spans` of one context, the oldest first."""

    def __init__(self, memory: Memory, weights: Weights) -> None:
        self.spans: list[Span] = []
        self._memory = memory
        self._weights = weights
        # The key of the weights under which the context was last seen.
        self._weights_key = weights.key
        # Each position before this one was read by `eval`, or lies in a span.
        self._known = 0
        # A recurrent state from after the last span, which a retry can go back to.
        self._checkpoint: _Checkpoint | None = None
        self._new_image: Span | None = None

    @property
    def is_reproducible(self) -> bool:
        """Return whether the tokens alone would give this context again."""
        return not self.spans

    def has(self, kind: Kind, within: int) -> bool:
        """Return whether a whole span of that kind lies in the first `within` positions."""
        return any(span.kind == kind and span.stop <= within for span in self.spans)

    def outside_media(self, position: int) -> int:
        """Return the position, or the start of the image that it would cut in two."""
        for span in self.spans:
            if span.kind == "media" and span.start < position < span.stop:
                return span.start
        return position

    def catch_up(self, llama: Llama) -> None:
        """Take note of whatever the program has done to the context since the last call."""
        count = llama.n_tokens
        if count <= self._known:
            self._cut_at(count)
        elif self._memory.length > self._known:  # somebody else has filled these positions
            is_media = sees_images(llama) or self._memory.length < count
            self._cut_at(self._known)
            self._add(self._known, count, "media" if is_media else "unknown")
            self._new_image = self.spans[-1] if is_media else None
            self._known = count
        if self._weights_key != self._weights.key:
            self._weights_key = self._weights.key
            self.spans = [span for span in self.spans if span.kind != "other weights"]
            if count:
                self._add(0, count, "other weights")

    def before_eval(self, llama: Llama) -> None:
        """Give an image that has just been read its stand-in tokens, and take a checkpoint."""
        if self._new_image and self._new_image in self.spans and sees_images(llama):
            _write_stand_in_tokens(llama, self._new_image)
        self._new_image = None
        self._take_checkpoint(llama)

    def before_generate(self, llama: Llama) -> None:
        """Take a checkpoint, but leave `input_ids` alone: the caller has copied its prompt."""
        self._new_image = None
        self._take_checkpoint(llama)

    def after_eval(self, llama: Llama) -> None:
        """Note that all positions so far are accounted for."""
        self._known = llama.n_tokens

    def trim_to(self, position: int) -> bool:
        """Trim the native cache back to `position`, and return whether that was possible."""
        return self._is_at(position) or self._memory.rewind(position)

    def resume_before(self, llama: Llama, position: int) -> bool:
        """Go back to the checkpoint, if there is one before `position`, and return whether it did.

        Only text lies between the checkpoint and `position`.
        """
        checkpoint = self._checkpoint
        if checkpoint is None or checkpoint.position > position:
            return False
        try:
            self._memory.load_checkpoint(checkpoint.state, checkpoint.position, checkpoint.length)
        except RuntimeError:
            return False
        set_token_count(llama, checkpoint.position)
        return True

    def as_saved(self) -> SavedContents:
        """Return the contents, to be kept with a state that is saved now."""
        return SavedContents(weights=self._weights_key, spans=[tuple(span) for span in self.spans])

    def after_load(self, llama: Llama, saved: SavedContents | None) -> None:
        """Note that the whole cache was replaced. Without `saved`, nobody knows by what."""
        self._known = llama.n_tokens
        self._checkpoint = None
        if saved:
            self._weights_key = saved["weights"]
            self.spans = [Span(*span) for span in saved["spans"]]
            return
        self._weights_key = self._weights.key
        self.spans = []
        if llama.n_tokens:
            self._add(0, llama.n_tokens, "unknown")

    def note_change_from(self, position: int) -> None:
        """Note that the native cache was trimmed, shifted or overwritten from there on."""
        self._known = min(self._known, position)
        if self._checkpoint and self._checkpoint.position > position:
            self._checkpoint = None

    def _take_checkpoint(self, llama: Llama) -> None:
        """Save a recurrent state once after each span, as it could never be computed again."""
        # A program may change a scale at each token, and a large model's state is slow to copy.
        if not self.spans or self.spans[-1].kind == "other weights":
            return
        if self._memory.recurrent and self._checkpoint is None and self._is_at(llama.n_tokens):
            state = self._memory.save_checkpoint()
            self._checkpoint = _Checkpoint(llama.n_tokens, self._memory.length, state)

    def _cut_at(self, position: int) -> None:
        self.note_change_from(position)
        kept = []
        for span in self.spans:
            if span.start >= position:
                continue
            is_whole = span.stop <= position
            kept.append(span if is_whole else Span(span.start, position, position, span.kind))
        self.spans = kept

    def _add(self, start: int, stop: int, kind: Kind) -> None:
        length = min(self._memory.length, stop)
        self.spans.append(Span(start, stop, length, kind))
        self._checkpoint = None

    def _is_at(self, position: int) -> bool:
        """Return whether the native cache holds just the first `position` known positions."""
        if position > self._known:
            return False
        for span in self.spans:
            if span.stop == position:
                return self._memory.length == span.length
        return self._memory.length == position


def _write_stand_in_tokens(llama: Llama, image: Span) -> None:
    """Put random tokens into `input_ids` where an image is.

    Upstream's handlers leave an earlier prompt's tokens there, so that prompt would be answered
    from the image. Only a prompt that was copied from `input_ids` matches random tokens, and only
    such a prompt means the image.
    """
    stand_ins = llama.input_ids[image.start : image.stop]
    if stand_ins.min() >= 0:  # a program's own negative marks match no text either
        stand_ins[:] = [secrets.randbelow(llama.n_vocab()) for _ in stand_ins]
