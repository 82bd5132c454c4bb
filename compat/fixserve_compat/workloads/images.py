"""Makes images for requests. The servers' environments import this too, and may lack Pillow."""

import base64
import io
import struct
import zlib
from typing import Any


def png(width: int, height: int, rows: bytes, *, bits: int = 8) -> bytes:
    """Return a greyscale PNG. Each of the `rows` begins with the byte that names its filter."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(rows, 1))
    return b"\x89PNG\r\n\x1a\n" + head + pixels + chunk(b"IEND", b"")


def stripes(shade: int, side: int = 32) -> bytes:
    """Return a square PNG whose pattern differs for each `shade`."""
    rows = (b"\0" + bytes((shade * x + y) % 256 for x in range(side)) for y in range(side))
    return png(side, side, b"".join(rows))


def data_url(data: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def in_format(kind: str, data: bytes) -> bytes:
    """Return a PNG's pixels in a format that Pillow knows by this name."""
    from PIL import Image

    converted = io.BytesIO()
    Image.open(io.BytesIO(data)).save(converted, kind, lossless=True)
    return converted.getvalue()


def with_image(
    message: dict[str, Any], shade: int, side: int = 32, kind: str = "PNG"
) -> dict[str, Any]:
    """Return the message with an image before its text. It is labelled as a PNG in any case."""
    data = stripes(shade, side) if kind == "PNG" else in_format(kind, stripes(shade, side))
    image = {"type": "image_url", "image_url": {"url": data_url(data)}}
    return message | {"content": [image, {"type": "text", "text": message["content"]}]}
