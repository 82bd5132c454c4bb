"""Says how long a step of a prefill may take while replies wait for it."""

from fixserve_patches.shared.pacing import Pace

# A step's time is known only from the one before it, so this leaves room up to half a second.
_SECONDS = 0.4
_SMALLEST_STEP = 32


def new_pace() -> Pace:
    """Return the pace for the prompts that are read beside a reply."""
    return Pace(_SECONDS, _SMALLEST_STEP)
