"""Knows which of a context's KV cache can be computed again from `Llama.input_ids`.

Only what went through `Llama.eval`, under today's adapters, can. All else is *opaque*: an image or
a sound that a chat handler has read, a state that a program has loaded or edited itself, and tokens
that were read under other adapters. No fix may save an opaque cache, or compute it again.
"""

import secrets
from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from fixserve import Wrap, attached
from fixserve_patches.llama_cpp.adapter.memory import MEMORY, Memory, set_token_count
from fixserve_patches.llama_cpp.adapter.upstream import (
    NATIVE,
    Llama,
    address_of,
    context_of,
    sees_images,
)
from fixserve_patches.llama_cpp.adapter.weights import WEIGHTS, Weights

CONTENTS = (*MEMORY, *WEIGHTS)

Kind = Literal["media", "other weights", "unknown"]

# The low-level calls name a context by its own address, or by that of its memory.
_by_address = WeakValueDictionary[int, "Contents"]()


class Span(NamedTuple):
    """The opaque positions from `start` to `stop`.

    `length` is what llama.cpp reports with the cache at `stop`. It is less after an image with
    M-RoPE, all of whose tokens have the same position in time.
    """

    start: int
    stop: int
    length: int
    kind: Kind


class _Checkpoint(NamedTuple):
    position: int
    length: int
    state: bytes


class Contents:
    """The opaque `spans` of one context, oldest first. The `Llama` keeps this."""

    def __init__(self, llama: Llama) -> None:
        self.spans: list[Span] = []
        self._memory = Memory.of(llama)
        self._weights_key = Weights.of(llama).key
        # Each position before this one was read by `eval`, or lies in a span.
        self._known = 0
        # A recurrent state from after the last span, which a retry can go back to.
        self._checkpoint: _Checkpoint | None = None
        self._new_image: Span | None = None
        context = context_of(llama)
        for handle in filter(None, (context.ctx, context.memory)):
            _by_address[address_of(handle)] = self

    @staticmethod
    def of(llama: Llama) -> "Contents":
        """Return them, brought up to date with whatever the program has done."""
        contents = attached(llama, "contents", lambda: Contents(llama))
        contents.catch_up(llama)
        return contents

    @property
    def is_reproducible(self) -> bool:
        return not self.spans

    def has(self, kind: Kind, within: int) -> bool:
        """Return whether a whole span of that kind lies in the first `within` positions."""
        return any(span.kind == kind and span.stop <= within for span in self.spans)

    def outside_media(self, position: int) -> int:
        """Return the position, or the start of the image that it would cut in two."""
        media = (span for span in self.spans if span.kind == "media")
        return next((span.start for span in media if span.start < position < span.stop), position)

    def before_eval(self, llama: Llama) -> None:
        """Give an image that has just been read its stand-in tokens, and take a checkpoint."""
        if self._new_image and self._new_image in self.spans and sees_images(llama):
            self._fill_in(llama, self._new_image)
        self._new_image = None
        self._take_checkpoint(llama)

    def before_generate(self, llama: Llama) -> None:
        """The caller has copied its prompt from `input_ids` by now, so those stay as they are."""
        self._new_image = None
        self._take_checkpoint(llama)

    def after_eval(self, llama: Llama) -> None:
        self._known = llama.n_tokens

    def _take_checkpoint(self, llama: Llama) -> None:
        """Save a recurrent state once after each span, as it could never be computed again."""
        # A program may change a scale at each token, and a large model's state is slow to copy.
        is_worth_it = self.spans and self.spans[-1].kind != "other weights"
        is_needed = is_worth_it and self._memory.recurrent and self._checkpoint is None
        if is_needed and self._is_at(llama.n_tokens):
            state = self._memory.save_checkpoint()
            self._checkpoint = _Checkpoint(llama.n_tokens, self._memory.length, state)

    def trim_to(self, position: int) -> bool:
        """Take the native cache back to `position`, if trimming can do that."""
        return self._is_at(position) or self._memory.rewind(position)

    def resume_before(self, llama: Llama, position: int) -> bool:
        """Go back to the checkpoint. Only text lies between that and `position`."""
        checkpoint = self._checkpoint
        if checkpoint is None or checkpoint.position > position:
            return False
        try:
            self._memory.load_checkpoint(checkpoint.state, checkpoint.position, checkpoint.length)
        except RuntimeError:
            return False
        set_token_count(llama, checkpoint.position)
        return True

    def as_saved(self) -> dict[str, Any]:
        """Return plain values, so that a pickled state still loads without fixserve."""
        return {"weights": self._weights_key, "spans": [tuple(span) for span in self.spans]}

    def after_load(self, llama: Llama, saved: dict[str, Any] | None) -> None:
        """The whole cache was replaced. With nothing `saved`, nobody knows by what."""
        self._known = llama.n_tokens
        self._checkpoint = None
        self._weights_key = saved["weights"] if saved else Weights.of(llama).key
        self.spans = [Span(*span) for span in saved["spans"]] if saved else []
        if not saved and llama.n_tokens:
            self._add(0, llama.n_tokens, "unknown")

    def note_change_from(self, position: int) -> None:
        """The native cache was trimmed, shifted or overwritten from there on."""
        self._known = min(self._known, position)
        if self._checkpoint and self._checkpoint.position > position:
            self._checkpoint = None

    def catch_up(self, llama: Llama) -> None:
        count = llama.n_tokens
        if count <= self._known:
            self._cut_at(count)
        elif self._memory.length > self._known:  # somebody else has filled these positions
            is_media = sees_images(llama) or self._memory.length < count
            self._cut_at(self._known)
            self._add(self._known, count, "media" if is_media else "unknown")
            self._new_image = self.spans[-1] if is_media else None
            self._known = count
        if self._weights_key != Weights.of(llama).key:
            self._weights_key = Weights.of(llama).key
            self.spans = [span for span in self.spans if span.kind != "other weights"]
            if count:
                self._add(0, count, "other weights")

    def _cut_at(self, position: int) -> None:
        self.note_change_from(position)
        self.spans = [
            span if span.stop <= position else Span(span.start, position, position, span.kind)
            for span in self.spans
            if span.start < position
        ]

    def _add(self, start: int, stop: int, kind: Kind) -> None:
        length = min(self._memory.length, stop)
        self.spans.append(Span(start, stop, length, kind))
        self._checkpoint = None

    def _is_at(self, position: int) -> bool:
        lengths = (span.length for span in self.spans if span.stop == position)
        return position <= self._known and self._memory.length == next(lengths, position)

    @staticmethod
    def _fill_in(llama: Llama, span: Span) -> None:
        """Upstream's handlers leave an earlier prompt's tokens where an image is.

        That prompt would then be answered from the image. Only a prompt that was copied from
        `input_ids` matches random tokens, and only such a prompt means the image.
        """
        stand_ins = llama.input_ids[span.start : span.stop]
        if stand_ins.min() >= 0:  # a program's own negative marks match no text either
            stand_ins[:] = [secrets.randbelow(llama.n_vocab()) for _ in stand_ins]


def set_tokens(llama: Llama, packed: bytes) -> None:
    """Note that a state was loaded which fixserve had saved, with just these tokens in it."""
    tokens = memoryview(packed).cast("q")
    llama.input_ids[: len(tokens)] = tokens
    set_token_count(llama, len(tokens))
    Contents.of(llama).after_load(llama, {"weights": Weights.of(llama).key, "spans": []})


def _note_replaced(call: Callable[..., Any], _: None, handle: object, *arguments: object) -> Any:
    if contents := _by_address.get(address_of(handle)):
        contents.note_change_from(0)
    return call(handle, *arguments)


def _note_edited(call: Callable[..., Any], _: None, handle: object, *arguments: Any) -> Any:
    sequence, start = (getattr(number, "value", number) for number in arguments[:2])
    result = call(handle, *arguments)
    # A recurrent state refuses to be trimmed, and then stays as it was.
    if result is not False and sequence <= 0 and (contents := _by_address.get(address_of(handle))):
        contents.note_change_from(max(start, 0))
    return result


def _watch(names: str, wrapper: Callable[..., Any], versions: str = "") -> list[Wrap]:
    return [Wrap((NATIVE / name).path, wrapper, versions=versions) for name in names.split()]


CACHE_WATCHERS = (
    *_watch("llama_memory_seq_rm llama_memory_seq_add llama_memory_seq_div", _note_edited),
    *_watch("llama_memory_clear llama_state_set_data llama_state_load_file", _note_replaced),
    *_watch("llama_state_seq_set_data llama_state_seq_load_file", _note_replaced),
    *_watch("llama_state_seq_set_data_ext", _note_replaced, ">=0.3.23"),
    *_watch("llama_kv_self_seq_rm llama_kv_self_seq_add", _note_edited, "<0.3.17"),
    *_watch("llama_kv_self_clear", _note_replaced, "<0.3.17"),
    *_watch("llama_set_state_data llama_load_session_file", _note_replaced, "<=0.3.23"),
)
