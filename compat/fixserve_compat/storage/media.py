"""Checks that mlx-vlm's prompt cache tells apart images with the same tokens and patches."""

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.agents.cases.common import WITH_TEXT_MODELS
from fixserve_compat.mlx_lm.architectures import VARIABLES
from fixserve_compat.mlx_vlm.architectures import tiny_family
from fixserve_compat.mlx_vlm.serving import ask, serve
from fixserve_compat.workloads.images import data_url, png
from fixserve_compat.workloads.requests import require, same_answer, words

_WIDE = (96, 32)
_TALL = (32, 96)


def _ask_about(server: LiveServer, model: str, size: tuple[int, int], *later: object) -> Reply:
    width, height = size
    grey = png(width, height, (b"\0" + b"\x80" * width) * height)
    image = {"type": "image_url", "image_url": {"url": data_url(grey)}}
    content = [image, {"type": "text", "text": words(30)}]
    body = {"model": model, "messages": [{"role": "user", "content": content}, *later]}
    return require(ask(server, body | {"max_tokens": 8, "temperature": 0, "logprobs": True}))


def same_pixels_in_another_shape(lab: Lab) -> Evidence:
    """Qwen3.5 is asked about a wide grey image, and then about a tall one."""
    model = tiny_family(lab, "qwen3_5")
    with serve(lab, model=model, variables=VARIABLES | {"APC_ENABLED": "0"}) as server:
        cold = _ask_about(server, model, _TALL)
    in_memory = VARIABLES | {"APC_ENABLED": "1", "APC_DISK_ENABLED": "0"}
    with serve(lab, model=model, variables=in_memory) as server:
        _ask_about(server, model, _WIDE)
        yield same_answer(
            "the tall one gets its cold answer", _ask_about(server, model, _TALL), cold
        )
        later: tuple[object, ...] = (
            {"role": "assistant", "content": "Grey."},
            {"role": "user", "content": "Why?"},
        )
        if lab.environment.version.startswith("0.6."):  # it has no checkpoint for a next turn
            later = ()
        reused = _ask_about(server, model, _TALL, *later).cached_tokens
        yield Check("a later request about it uses the cache", bool(reused), f"{reused} tokens")


CASES = [Case("mlx-vlm.media-cache", same_pixels_in_another_shape, versions=WITH_TEXT_MODELS)]
