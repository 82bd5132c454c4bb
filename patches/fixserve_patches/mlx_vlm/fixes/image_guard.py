"""An image or a sound is silently dropped, a broken image gets 500, and a huge one is decoded.

Refuses with 400 an image, audio or a video that the model would never get, and an image that is
broken or huge. Has the caches tell all sounds apart, and an image from an older one at its URL.
"""

from typing import Any

from fixserve import (
    ApiError,
    Changes,
    Exchange,
    ModuleFix,
    Namespace,
    Proceed,
    current_exchange,
    refusal,
)
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.paths import objects_in
from fixserve.protocol.responses import Responses
from fixserve_patches.mlx_vlm.adapter import generation, prefix_cache, senses, server, upstream
from fixserve_patches.mlx_vlm.state import request_state
from fixserve_patches.shared.history import media

FIX = ModuleFix(__name__, serving=True, seams=senses.SEAMS)

# This is above a 50-megapixel photograph. Decoding takes about 15 bytes for each pixel.
MAX_PIXELS = 64_000_000
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels; scale it down"
# The types of parts that the server reads in each API. It passes over all others.
_PARTS_OF_A_CHAT = ("image_url", "input_image", "input_audio", "input_video", "video_url", "video")
_PARTS_OF_RESPONSES = ("image_url", "input_image")
_PARTS_OF_MESSAGES = ("image",)


def _refusal(why: str) -> ApiError:
    return refusal(FIX.id, "messages", f"An image cannot be used: {why}.", code="invalid_image")


@FIX.after(Namespace("PIL.Image").function("open"))
def _refuse_huge_image(result: Any, /) -> None:
    """Refuse an image by its size, when only its header has been read."""
    exchange = current_exchange()
    if exchange and result.width * result.height > MAX_PIXELS:
        exchange.error = _refusal(_TOO_LARGE)
        raise exchange.error


@FIX.around(upstream.UTILS.function("load_image"))
def _refuse_broken_image(proceed: Proceed[object], /) -> object:
    exchange = current_exchange()
    if exchange is None:
        return proceed()
    with server.noting_errors(exchange):
        try:
            return proceed()
        except Exception as error:
            # Upstream's message quotes the whole image, and goes into its log.
            cause = type(error.__cause__ or error).__name__
            if exchange.error is not None or cause == "DecompressionBombError":
                raise exchange.error or _refusal(_TOO_LARGE) from None
            why = f"it does not load ({cause}); send a whole PNG or JPEG, as a data URL or a link"
            raise _refusal(why) from None


@FIX.after(server.getting_model)
def _check_against_the_model(result: tuple[object, object, object], /) -> None:
    """Refuse a user's media that the model or the route would drop.

    An image from a tool is not the user's, and gets a note in its place.
    """
    exchange = current_exchange()
    if exchange is None:
        return
    model, processor, config = result
    is_blind = senses.cannot_see(model, processor, config)
    if is_blind:
        request_state(exchange).is_model_blind = True
    readable = _readable_parts(exchange)
    body = exchange.request.body
    for role, part in media.media_in(objects_in(body.get("messages") or body.get("input"))):
        kind = media.kind_of(part)
        if role != "user":
            continue
        if kind == media.AUDIO and senses.cannot_hear(model, config):
            why = "this model cannot hear. Remove it, or use another model"
        elif kind != media.AUDIO and is_blind:
            why = "this model cannot see. Remove it, or use another model"
        elif part["type"] not in readable:
            why = f"this route reads only parts of these types: {', '.join(readable)}"
        else:
            continue
        with server.noting_errors(exchange):
            raise media.unreadable(FIX.id, kind, why)


def _readable_parts(exchange: Exchange) -> tuple[str, ...]:
    dialect = exchange.request.dialect
    if isinstance(dialect, Responses):
        return _PARTS_OF_RESPONSES
    return _PARTS_OF_MESSAGES if isinstance(dialect, Anthropic) else _PARTS_OF_A_CHAT


@FIX.around(generation.preparing_inputs)
def _check_against_the_processor(
    proceed: Proceed[Any],
    /,
    processor: object,
    images: object = None,
    audio: Any = None,
    videos: object = None,
) -> object:
    """Refuse media on which the model's processor fails, or which it drops."""
    exchange = current_exchange()
    if exchange is None or not (images or audio or videos):
        return proceed()
    with server.noting_errors(exchange):
        if audio and len(audio) > 1 and not getattr(processor, "supports_multiple_audio", False):
            why = "this model takes only one sound in a conversation. Remove the others"
            raise media.unreadable(FIX.id, media.AUDIO, why)
        try:
            inputs = proceed()
        except ApiError:
            raise
        except Exception as error:
            raise _refusal_after(error, has_images=bool(images), has_audio=bool(audio)) from None
        if (images or videos) and not senses.media_among(inputs):
            kind = media.IMAGE if images else media.VIDEO
            raise media.unreadable(FIX.id, kind, "this model's processor drops it. Remove it")
        if audio and not senses.audio_among(inputs):
            why = "this model cannot hear. Remove it, or use another model"
            raise media.unreadable(FIX.id, media.AUDIO, why)
    if audio and inputs.get("input_features") is None:
        request_state(exchange).unhashed_audio.update(senses.audio_among(inputs))
    return inputs


def _refusal_after(error: Exception, *, has_images: bool, has_audio: bool) -> ApiError:
    """Return the refusal for an error of the model's processor."""
    raised = f"the model's processor raised {type(error).__name__}"
    if has_images:
        check = "its size and shape, and that the text holds no image token"
        return _refusal(f"{raised}; check {check}")
    kind = media.AUDIO if has_audio else media.VIDEO
    return media.unreadable(FIX.id, kind, f"{raised}. Check the file, and that the model takes it")


@FIX.before(prefix_cache.hashing_media, versions=upstream.STAGED)
def _hash_all_audio(**given: Any) -> Changes:
    """Put all of a request's audio into its cache key.

    The server hashes only `input_features`, so other families' sounds would share a cache.
    """
    exchange = current_exchange()
    audio = request_state(exchange).unhashed_audio if exchange else {}
    if not audio:
        return None
    hashed = given.get("media") or {}
    return {"media": {**hashed, **audio}}


@FIX.before(server.embedding, versions=f"{upstream.STAGED},<0.8.6")
def _hash_images_by_content(raw_inputs: dict[str, Any], images: Any = None) -> Changes:
    """Add the images' content to the key of their features, which is only their paths or URLs."""
    pixels = raw_inputs.get("pixel_values") if images else None
    if pixels is None:
        return None
    return {"images": [*images, str(prefix_cache.hash_of_pixels(pixels))]}
