"""The marks that fixserve puts on upstream's `LlamaState`.

Upstream's disk cache pickles them with the state. So they are plain values, and keep their names.
"""

from typing import Any

from fixserve_patches.llama_cpp.adapter.contents import SavedContents

_MODEL = "fixserve_model"
_CONTENTS = "fixserve_contents"


def mark_model(state: Any, identity: str) -> None:
    """Mark a state with the identity of the model that has saved it."""
    setattr(state, _MODEL, identity)


def marked_model(state: Any) -> str | None:
    """Return the identity of a state's model, or None if it was saved without fixserve."""
    return getattr(state, _MODEL, None)


def mark_contents(state: Any, contents: SavedContents) -> None:
    """Mark a state with what it holds beyond its tokens."""
    setattr(state, _CONTENTS, contents)


def marked_contents(state: Any) -> SavedContents | None:
    """Return what a state holds beyond its tokens, or None if it was saved without fixserve."""
    return getattr(state, _CONTENTS, None)
