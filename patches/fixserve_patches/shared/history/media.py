"""Finds the images, sounds and videos of a request, and refuses those that a model cannot take."""

from collections.abc import Iterator, Sequence

from fixserve import ApiError, refusal
from fixserve.protocol.paths import Body, objects_in

IMAGE = "an image"
AUDIO = "audio"
VIDEO = "a video"

_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image"), IMAGE),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), AUDIO),
    **dict.fromkeys(("video", "video_url", "input_video"), VIDEO),
}


def kind_of(part: Body) -> str | None:
    """Return IMAGE, AUDIO or VIDEO for a content part of any API, or None for any other part."""
    return _KINDS.get(str(part.get("type")))


def media_in(messages: Sequence[Body]) -> Iterator[tuple[str, Body]]:
    """Yield each part that is an image, audio or a video, with the role of its message."""
    for message in messages:
        for part in objects_in(message.get("content")):
            if kind_of(part):
                yield str(message.get("role") or "user"), part


def unreadable(fix_id: str, kind: str | None, why: str) -> ApiError:
    """Return the 400 for a request that would otherwise be answered without its medium."""
    message = f"The request has {kind}, but {why}."
    return refusal(fix_id, "messages", message, code="unsupported_media")
