"""Starts mlx-vlm's server on the tiny Gemma 4."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fixserve_compat import Lab, LiveServer, Reply
from fixserve_compat.mlx_lm.models import download
from fixserve_compat.mlx_vlm import tiny
from fixserve_compat.workloads.images import data_url
from fixserve_compat.workloads.requests import ONLY_WORDS

GREEDY_WORDS: dict[str, Any] = {"temperature": 0, "logit_bias": ONLY_WORDS["logit_bias"]}


def tiny_gemma(lab: Lab) -> str:
    """Return the folder of the tiny Gemma 4 and its images.

    Each release has its own, because they differ in the weights that they expect.
    """
    from fixserve_compat.installs.store import cached

    def build(folder: Path) -> None:
        lab.call(tiny.write_model, str(folder), download(lab, "tokenizer*.json"))

    recipe = lab.environment.version + Path(tiny.__file__).read_text()
    return str(cached("tiny-gemma", recipe, build))


@contextmanager
def serve(lab: Lab, *flags: object, model: str = "", **options: Any) -> Iterator[LiveServer]:
    flags = ("--host", "127.0.0.1", "--model", model or tiny_gemma(lab), *flags)
    # The usual folder lists the user's own machines, which the server would then call.
    own_cluster = {"MLX_VLM_CLUSTER_STATE_DIR": str(lab.directory / "cluster")}
    options["variables"] = own_cluster | (options.get("variables") or {})
    with lab.serve(*flags, **options) as server:
        while "'preload_in_progress': True" in str(server.get("/health").events):
            time.sleep(0.02)
        yield server


def question(lab: Lab, text: str, *images: str, **settings: Any) -> dict[str, Any]:
    """Return the body of a greedy chat. Each image is a URL, or the name of one of the model's."""
    folder = tiny_gemma(lab)
    parts = []
    for image in images:
        url = data_url(Path(folder, image).read_bytes()) if image in tiny.IMAGES else image
        parts.append({"type": "image_url", "image_url": {"url": url}})
    content = [*parts, {"type": "text", "text": text}] if parts else text
    body = {"model": folder, "messages": [{"role": "user", "content": content}], "max_tokens": 8}
    return body | GREEDY_WORDS | settings


def ask(server: LiveServer, body: dict[str, Any], on_event: Any = None) -> Reply:
    return server.post("/v1/chat/completions", body, on_event)
