"""Finds which media a loaded model can take, and where a processor puts them among its outputs."""

import inspect
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from fixserve_patches.mlx_vlm.adapter.upstream import PROMPTS

SEAMS = (PROMPTS.seam("MODEL_CONFIG"),)

_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "position_ids")
_OF_PICTURES = re.compile(r"image|pixel|video|patch|grid|tgt_sizes|spatial|crop|tile|aspect")


def cannot_see(model: object, processor: object, config: object) -> bool:
    """Return True only where an image is sure to be lost. Processors differ too much for more."""
    if _is_a_plain_tokenizer(processor):
        return True
    formats = import_module(PROMPTS.path).MODEL_CONFIG
    message_format = formats.get(str(getattr(config, "model_type", "")).lower())
    if message_format is not None and message_format.name == "TEXT_ONLY":
        return True
    has_no_tower = getattr(model, "vision_tower", True) is None
    return has_no_tower and not getattr(config, "vision_config", None)


def _is_a_plain_tokenizer(processor: Any) -> bool:
    if hasattr(processor, "image_processor") or not hasattr(processor, "convert_tokens_to_ids"):
        return False
    process = getattr(processor, "process", processor)
    return not callable(process) or "images" not in inspect.signature(process).parameters


def cannot_hear(model: object, config: object) -> bool:
    """Return whether the model has no audio tower. Its family's processor takes audio anyway."""
    return getattr(model, "audio_tower", True) is None and not getattr(config, "audio_config", None)


def media_among(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the processor's outputs that are not just the text."""
    return {
        name: value for name, value in inputs.items() if name not in _OF_TEXT and value is not None
    }


def audio_among(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the processor's outputs for audio.

    Each family has its own names for these, so all media count that are not known as pictures.
    """
    media = media_among(inputs)
    return {name: value for name, value in media.items() if not _OF_PICTURES.search(name)}
