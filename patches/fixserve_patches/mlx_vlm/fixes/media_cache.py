"""A prompt is answered from the cache of another with the same pixels in another shape.

Adds all that the processor made of a request's images, audio and video to the key of its cached
state. The server itself looks at three of those inputs.
"""

from typing import Any

from fixserve import ModuleFix
from fixserve_patches.mlx_vlm.adapter import prefix_cache, server, upstream

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    serving=True,
    seams=(*server.QUEUED_REQUEST, prefix_cache.HASHING),
)

_ALREADY_IN_THE_KEY = ("input_ids", "pixel_values", "pixel_values_videos", "input_features")
_OF_THE_TEXT = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")


@FIX.after(server.receiving)
def _complete_keys(result: tuple[list[Any], bool], /) -> None:
    arrivals, _ = result
    for request in arrivals:
        has_media = request.images or request.audio or request.videos
        if not has_media or request.apc_semantic_hash is None:
            continue
        if inputs := _other_media_inputs(request.raw_inputs):
            request.apc_semantic_hash = prefix_cache.key_with(request.apc_semantic_hash, inputs)


def _other_media_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the media inputs that the server leaves out of its key.

    Those with an entry for each token stay out, or no later turn could use the cache.
    """
    token_count = inputs["input_ids"].shape[-1]
    others = {}
    for name, value in inputs.items():
        if name in _ALREADY_IN_THE_KEY or name in _OF_THE_TEXT:
            continue
        shape = tuple(getattr(value, "shape", ()))
        is_per_token = shape[:2] == (1, token_count) or shape == (token_count,)
        if not is_per_token:
            others[name] = value
    return others
