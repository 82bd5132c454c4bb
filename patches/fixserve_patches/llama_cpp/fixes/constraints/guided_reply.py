"""Masks the logits of a reply, so that it keeps to its constraints."""

from dataclasses import dataclass
from typing import Any

from fixserve import ApiError
from fixserve.upstream import LazyModule
from fixserve_patches.shared.constraints.guide import Guide
from fixserve_patches.shared.constraints.plan import OutputConstraints

np: Any = LazyModule("numpy")


@dataclass
class GuidedReply:
    """A reply from a model with its own template. It gets its `guide` once its prompt is known."""

    constraints: OutputConstraints
    guide: Guide | None = None
    # No exception gets out of a sampler's callback, so one waits here until the token is sampled.
    _error: ApiError | None = None

    def mask_logits(self, tokens: object, logits: Any) -> Any:
        """Return the logits, with minus infinity for each token that is not allowed next."""
        try:
            mask = self.guide.mask() if self.guide else None
        except ApiError as error:
            self._error = error
            return logits
        if mask is None:
            return logits
        allowed = np.unpackbits(np.frombuffer(mask, "uint8"), count=len(logits), bitorder="little")
        return np.where(allowed, logits, -np.inf)

    def accept(self, token: int) -> None:
        """Go on past a sampled token, or raise the error that its mask has met."""
        if self._error:
            raise self._error
        if self.guide:
            self.guide.accept(token)
