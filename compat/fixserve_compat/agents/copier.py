"""A scripted model that writes a file again, word for word."""

from pathlib import Path

from fixserve_compat.agents.scripted import after_thinking, scripted_model

_WORDS = [f"entry_{number};" for number in range(200)]
FILE = "".join(_WORDS)
REQUEST_TO_COPY = f"Write this again: {FILE}"


def copier() -> Path:
    """Return the folder of the model that answers any request with `FILE`."""
    return scripted_model({"": after_thinking("A copy.", FILE)}, words=_WORDS)
