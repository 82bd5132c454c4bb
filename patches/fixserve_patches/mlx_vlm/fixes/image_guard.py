"""A broken or oversized image fails its own request with 400."""

from typing import Any

from fixserve import ApiError, Fix, Wrap
from fixserve.events import refusal
from fixserve.serving.pipeline import current_exchange
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_vlm.adapter.generation import preparing_inputs
from fixserve_patches.mlx_vlm.adapter.server import noting_errors
from fixserve_patches.mlx_vlm.adapter.upstream import UTILS

ID = "mlx-vlm.image-guard"

# Above a 50-megapixel photograph. Decoding takes about 15 bytes for each pixel.
MAX_PIXELS = 64_000_000


def _refusal(why: str) -> ApiError:
    return refusal(ID, "messages", f"An image cannot be used: {why}.", code="invalid_image")


def _too_large() -> ApiError:
    return _refusal(f"it has over {MAX_PIXELS:,} pixels; scale it down")


def _open(wrapped: Wrapped[Any], _: None, /, *args: object, **kwargs: object) -> object:
    """Opening reads only the header."""
    image = wrapped(*args, **kwargs)
    if (exchange := current_exchange()) and image.width * image.height > MAX_PIXELS:
        with noting_errors(exchange):
            raise _too_large()
    return image


def _load(wrapped: Wrapped[object], _: None, /, *args: object, **kwargs: object) -> object:
    if (exchange := current_exchange()) is None:
        return wrapped(*args, **kwargs)
    with noting_errors(exchange):
        try:
            return wrapped(*args, **kwargs)
        except Exception as error:
            # Upstream's message quotes the whole image, and goes into its log.
            cause = type(error.__cause__ or error).__name__
            if exchange.error is not None or cause == "DecompressionBombError":
                raise exchange.error or _too_large() from None
            why = f"it does not load ({cause}); send a whole PNG or JPEG, as a data URL or a link"
            raise _refusal(why) from None


def _prepare_inputs(
    wrapped: Wrapped[object], _: None, /, *args: object, **kwargs: object
) -> object:
    if (exchange := current_exchange()) is None or not kwargs.get("images"):
        return wrapped(*args, **kwargs)
    with noting_errors(exchange):
        try:
            return wrapped(*args, **kwargs)
        except ApiError:
            raise
        except Exception as error:
            why = (
                f"the model's processor raised {type(error).__name__}; check its size and shape, "
                "and that the text holds no image token"
            )
            raise _refusal(why) from None


FIX = Fix(
    id=ID,
    symptom="A broken image gets 500, and a huge one is decoded at any cost in memory.",
    remedy="Refuses either with 400, by the image's header where that tells.",
    serving=True,
    wraps=(
        Wrap("PIL.Image:open", _open),
        UTILS.wrap("load_image", _load),
        preparing_inputs(_prepare_inputs),
    ),
)
