"""Checks that a server sees the same in an image, whatever its format."""

from typing import Any

from fixserve_compat import Check, Evidence, LiveServer
from fixserve_compat.workloads.images import with_image
from fixserve_compat.workloads.requests import require

_QUESTION = {"role": "user", "content": "What is this?"}


def sees_each_format(server: LiveServer, **greedy: Any) -> Evidence:
    """Ask about two pictures in each lossless format, for the answers that their PNGs get."""
    shades = (1, 77)
    expected = [
        require(server.chat([with_image(_QUESTION, s, 320)], **greedy)).text for s in shades
    ]
    if expected[0] == expected[1]:
        raise RuntimeError("the model does not tell the images apart")
    for kind in ("WEBP", "TIFF"):
        texts = [server.chat([with_image(_QUESTION, s, 320, kind)], **greedy).text for s in shades]
        yield Check.equal(f"{kind} is seen", texts, expected)
