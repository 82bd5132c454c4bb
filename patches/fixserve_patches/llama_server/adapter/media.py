"""The images and sounds of a prompt, and how many tokens the server makes of each."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from fixserve.protocol.openai import image_part
from fixserve.protocol.paths import Body, at

_KINDS = ("image_url", "input_audio", "input_video")
# The template only marks an image's place, so it need not be sent, or fetched, for that.
_STAND_IN = image_part("data:image/png;base64,AAAA")


class Medium(NamedTuple):
    """An image, a sound or a video, as a `part` of a chat's message.

    In a list of tokens, its negative `id` stands for each of its own.
    """

    part: Body
    id: int

    @classmethod
    def of(cls, part: Body) -> "Medium":
        """Return the medium in a part. Equal contents get equal ids."""
        digest = hashlib.sha256(json.dumps(part.get(part["type"])).encode()).digest()
        return cls(part, -1 - int.from_bytes(digest[:7], "big"))

    @property
    def base64(self) -> str | None:
        """Return its data, or None if the server has to fetch that."""
        url = str(at(self.part, ("image_url", "url")) or "")
        data = url.partition(",")[2] if url.startswith("data:") else None
        return data or at(self.part, (self.part["type"], "data"))


def is_medium(part: object) -> bool:
    """Return whether a part of a message is an image, a sound or a video."""
    return isinstance(part, dict) and part.get("type") in _KINDS


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def without_media(chat: Mapping[str, Any]) -> tuple[Body, list[Medium]]:
    """Return a chat without image data that renders the same, and the media in their order."""
    media: list[Medium] = []

    def lightened(message: Body) -> Body:
        parts = message.get("content")
        if not isinstance(parts, list):
            return message
        media.extend(Medium.of(part) for part in parts if is_medium(part))
        light = [_STAND_IN if _is_image(part) else part for part in parts]
        return {**message, "content": light}

    messages = [lightened(message) for message in chat["messages"]]
    return {**chat, "messages": messages}, media


def in_raw_prompt(prompt: Mapping[str, Any]) -> list[Medium]:
    """Return the media of a prompt for `/completion`."""
    parts = (
        image_part(f"data:image/png;base64,{data}") for data in prompt.get("multimodal_data", ())
    )
    return [Medium.of(part) for part in parts]


def raw_prompt(text: str, media: list[Medium]) -> Body | None:
    """Return a prompt for `/completion`, or None if a medium is a URL, which it does not take."""
    data = [medium.base64 for medium in media]
    return {"prompt_string": text, "multimodal_data": data} if all(data) else None
