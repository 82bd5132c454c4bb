"""The status page: one document, which may run only its own script and ask only its server."""

import base64
import hashlib
from functools import cache
from pathlib import Path


@cache
def page() -> bytes:
    document = _read("page.html")
    for mark, name in (("STYLE", "page.css"), ("SCRIPT", "page.js")):
        digest = base64.b64encode(hashlib.sha256(part := _read(name)).digest())
        document = document.replace(f"{mark}_HASH".encode(), digest).replace(mark.encode(), part)
    return document


def _read(name: str) -> bytes:
    return Path(__file__).with_name(name).read_bytes()
