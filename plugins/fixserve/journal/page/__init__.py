"""The status page: one document, which may run only its own script and ask only its server."""

import base64
import hashlib
from functools import cache
from pathlib import Path


@cache
def page() -> bytes:
    """Return the page with its style and script inlined, and their hashes in its policy."""
    document = _read("page.html")
    for placeholder, name in ((b"STYLE", "page.css"), (b"SCRIPT", "page.js")):
        part = _read(name)
        digest = base64.b64encode(hashlib.sha256(part).digest())
        document = document.replace(placeholder + b"_HASH", digest)
        document = document.replace(placeholder, part)
    return document


def _read(name: str) -> bytes:
    return Path(__file__).with_name(name).read_bytes()
