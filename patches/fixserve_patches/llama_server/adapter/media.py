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
    """`part` is as in a chat. In a list of tokens, the negative `id` stands for each of its own."""

    part: Body
    id: int

    @classmethod
    def of(cls, part: Body) -> "Medium":
        digest = hashlib.sha256(json.dumps(part.get(part["type"])).encode()).digest()
        return cls(part, -1 - int.from_bytes(digest[:7], "big"))

    @property
    def base64(self) -> str | None:
        """None for one that the server has to fetch."""
        url = str(at(self.part, ("image_url", "url")) or "")
        data = url.partition(",")[2] if url.startswith("data:") else None
        return data or at(self.part, (self.part["type"], "data"))


def is_medium(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _KINDS


def without_media(chat: Mapping[str, Any]) -> tuple[Body, list[Medium]]:
    """A chat that renders the same, and its media in their order."""
    media: list[Medium] = []

    def lightened(message: Body) -> Body:
        if not isinstance(parts := message.get("content"), list):
            return message
        media.extend(Medium.of(part) for part in parts if is_medium(part))
        is_image = (is_medium(part) and part["type"] == "image_url" for part in parts)
        light = [_STAND_IN if image else part for part, image in zip(parts, is_image, strict=True)]
        return {**message, "content": light}

    return {**chat, "messages": [*map(lightened, chat["messages"])]}, media


def in_raw_prompt(prompt: Mapping[str, Any]) -> list[Medium]:
    parts = (
        image_part(f"data:image/png;base64,{data}") for data in prompt.get("multimodal_data", ())
    )
    return [*map(Medium.of, parts)]


def raw_prompt(text: str, media: list[Medium]) -> Body | None:
    """For `/completion`, which takes no URL."""
    data = [medium.base64 for medium in media]
    return {"prompt_string": text, "multimodal_data": data} if all(data) else None
