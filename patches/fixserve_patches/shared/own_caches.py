"""Tells which stored KV caches belong to a prompt's own conversation."""

from collections.abc import Sequence

from fixserve_patches.shared.checkpoints.tokens import common_length, length


def is_same_conversation(cached: bytes, prompt: bytes) -> bool:
    """Return whether a prompt starts with most of a cache's tokens.

    A cache of which it shares less, such as only the system prompt, belongs to another chat.
    """
    return 2 * common_length(cached, prompt) > length(cached)


def has_others_than(prompt: bytes, keys: Sequence[bytes]) -> bool:
    """Return whether a cache parts from the prompt sooner than the nearest one does.

    The turns of the task that has just ended all part from the next turn at one place.
    """
    shares = [common_length(key, prompt) for key in keys]
    most = max(shares, default=0)
    return any(shared < min(most, length(key)) for key, shared in zip(keys, shares, strict=True))


def own_caches(keys: Sequence[bytes], prompts: Sequence[bytes]) -> set[bytes]:
    """Choose, of the caches with these tokens, those that the prompts would go on from."""
    kept: set[bytes] = set()
    for prompt in prompts:
        shared = {
            key: common_length(key, prompt) for key in keys if is_same_conversation(key, prompt)
        }
        # A cache that cannot be trimmed is of use only if the prompt starts with all of it.
        prefixes = [key for key in shared if prompt.startswith(key)]
        if shared:
            kept.add(max(shared, key=shared.__getitem__))
        if prefixes:
            kept.add(max(prefixes, key=len))
    return kept
