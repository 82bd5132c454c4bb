"""A broken image gets 500, and a huge one is decoded at any cost in memory.

Refuses either with 400, by the image's header where that tells.
"""

from typing import Any

from fixserve import ApiError, ModuleFix, Namespace, Proceed, current_exchange, refusal
from fixserve_patches.mlx_vlm.adapter import generation, server, upstream

FIX = ModuleFix(__name__, serving=True)

# Above a 50-megapixel photograph. Decoding takes about 15 bytes for each pixel.
MAX_PIXELS = 64_000_000
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels; scale it down"


def _refusal(why: str) -> ApiError:
    return refusal(FIX.id, "messages", f"An image cannot be used: {why}.", code="invalid_image")


@FIX.wrap(Namespace("PIL.Image"), "open")
def _open(result: Any, /) -> None:
    """Opening reads only the header."""
    if (exchange := current_exchange()) and result.width * result.height > MAX_PIXELS:
        exchange.error = _refusal(_TOO_LARGE)
        raise exchange.error


@FIX.wrap(upstream.UTILS, "load_image")
def _load(proceed: Proceed[object], /) -> object:
    if (exchange := current_exchange()) is None:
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


@FIX.at(generation.preparing_inputs)
def _prepare_inputs(proceed: Proceed[object], /, images: object = None) -> object:
    if (exchange := current_exchange()) is None or not images:
        return proceed()
    with server.noting_errors(exchange):
        try:
            return proceed()
        except ApiError:
            raise
        except Exception as error:
            why = (
                f"the model's processor raised {type(error).__name__}; check its size and shape, "
                "and that the text holds no image token"
            )
            raise _refusal(why) from None
