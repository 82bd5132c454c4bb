"""The layer of `image-formats`."""

import base64
import binascii
import io
import re
from collections.abc import AsyncIterator
from hashlib import sha256

from cachetools import LRUCache

from fixserve import Chunk, record, refusal
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import mentions, off_loop, whole_body, with_whole_body
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import Body, Path, at, objects_in, replaced

_IMAGE_PART = re.compile(rb'"image_url"')
# A file is known by its first bytes, since agents label it by its name.
_FORMATS = {
    "WEBP": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "AVIF": re.compile(rb"....ftypavi[fs]", re.DOTALL),
    "TIFF": re.compile(rb"II\*\0|MM\0\*"),
}
_HEAD_CHARACTERS = 16
# This is 8,000 by 8,000, the most that Anthropic's API takes.
_MOST_PIXELS = 64_000_000
# Each turn of a chat brings its images again.
_REMEMBERED_BYTES = 16 * 2**20


class ImageFormats(Layer):
    """Sends an image as PNG if llama.cpp cannot read its format."""

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._converted: LRUCache[bytes, str] = LRUCache(_REMEMBERED_BYTES, len)

    def applies_to(self, request: GatewayRequest) -> bool:
        return mentions(request, _IMAGE_PART)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        given = await whole_body(request)
        body = given
        for place, url in _inline_images(given):
            if kind := _unreadable_format(url):
                body = replaced(body, place, await self._as_png(url, kind))
        if body is not given:
            request = await with_whole_body(request, body)
        async for chunk in call_next(request):
            yield chunk

    async def _as_png(self, url: str, kind: str) -> str:
        key = sha256(url.encode(errors="replace")).digest()
        png = self._converted.get(key)
        if png is None:
            try:
                png = await off_loop(True, _converted, url, kind)
            except (OSError, ValueError) as error:
                message = f"An image in {kind} format cannot be read: {error}. Send it as PNG."
                raise refusal(self.fix_id, "messages", message, code="unsupported_media") from None
            record(self.fix_id, "repaired", f"converted an image from {kind}")
            if len(png) <= _REMEMBERED_BYTES:
                self._converted[key] = png
        return png


def _inline_images(chat: Body) -> list[tuple[Path, str]]:
    """Return each image that is given as data, after its place."""
    found: list[tuple[Path, str]] = []
    for index, message in enumerate(objects_in(chat.get("messages"))):
        for number, part in enumerate(objects_in(message.get("content"))):
            inner = (
                ("image_url", "url") if isinstance(part.get("image_url"), dict) else ("image_url",)
            )
            url = at(part, inner)
            if isinstance(url, str) and url.startswith("data:"):
                found.append((("messages", index, "content", number, *inner), url))
    return found


def _unreadable_format(url: str) -> str | None:
    start = url.find(",") + 1
    try:
        head = base64.b64decode(url[start : start + _HEAD_CHARACTERS])
    except (binascii.Error, ValueError):  # the server will say so
        return None
    return next((kind for kind, pattern in _FORMATS.items() if pattern.match(head)), None)


def _converted(url: str, kind: str) -> str:
    """Return the URL of a PNG with the same pixels, or with those of the first frame."""
    from PIL import Image  # most gateways never need it

    data = io.BytesIO(base64.b64decode(url.partition(",")[2]))
    png = io.BytesIO()
    try:
        with Image.open(data, formats=[kind]) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            image.convert("RGB").save(png, "PNG", compress_level=1)
    except Image.DecompressionBombError:
        raise ValueError(f"it has over {_MOST_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError("it is damaged") from None
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
