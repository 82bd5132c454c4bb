"""Finds out which states in a batching server come from requests that may be saved.

The MLX servers store a state under its tokens, and do not say which request it belongs to. So the
tokens are compared with the prompts that the server has taken up since it was last idle.
"""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from fixserve_patches.shared.checkpoints.tokens import length

# These bound the memory of a server that is never idle.
_MOST_PROMPTS = 1024
_MOST_TOKENS = 2**22


class _Prompt(NamedTuple):
    tokens: bytes
    media: Hashable
    may_be_saved: bool


class RunningPrompts:
    """The prompts of the requests that may still be running. Only the generation thread uses it.

    `media` stands for what a state depends on beside its tokens, such as images.
    """

    def __init__(self) -> None:
        self._prompts: deque[_Prompt] = deque()
        self._token_count = 0
        self._has_forgotten_a_private_prompt = False

    def add(self, tokens: bytes, media: Hashable = None, *, may_be_saved: bool) -> None:
        """Note a request that the server takes up."""
        self._prompts.append(_Prompt(tokens, media, may_be_saved))
        self._token_count += length(tokens)
        while len(self._prompts) > _MOST_PROMPTS or self._token_count > _MOST_TOKENS:
            oldest = self._prompts.popleft()
            self._token_count -= length(oldest.tokens)
            if not oldest.may_be_saved:
                self._has_forgotten_a_private_prompt = True

    def clear(self) -> None:
        """Forget all prompts, because no request is running."""
        self._prompts.clear()
        self._token_count = 0
        self._has_forgotten_a_private_prompt = False

    def may_save(self, tokens: bytes, media: Hashable = None) -> bool:
        """Return whether the state of these tokens is known to hold nothing private."""
        prompts = [prompt for prompt in self._prompts if prompt.media == media]
        if any(prompt.may_be_saved and prompt.tokens.startswith(tokens) for prompt in prompts):
            return True
        # The tokens end with a reply, which any request with a prefix of them may have generated.
        authors = [prompt for prompt in prompts if tokens.startswith(prompt.tokens)]
        if not authors or self._has_forgotten_a_private_prompt:
            return False
        return all(prompt.may_be_saved for prompt in authors)
