"""Starts llama-server on a tiny model, and reads its replies in every API."""

import re
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fixserve_compat import Lab, LiveServer, Reply
from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.workloads.requests import ONLY_WORDS

TOOLS_FLAGS = ("--chat-template-file", str(Path(__file__).with_name("tools.jinja")))
GREEDY_WORDS: dict[str, Any] = {"logit_bias": ONLY_WORDS["logit_bias"], "temperature": 0}
# A float32 cache keeps rounding from changing a random model's choice when batches differ.
USUAL_FLAGS = ("-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-fit", "off")


def serve(
    lab: Lab, *flags: object, kind: str = "dense", context: int = 4096, **options: Any
) -> AbstractContextManager[LiveServer]:
    return lab.serve("-m", tiny_gguf(kind), "-c", context, *USUAL_FLAGS, *flags, **options)


def image_flags() -> list[object]:
    """Return the flags for a projector that fits each tiny model.

    It gives a token for each 32 by 32 pixels.
    """
    return ["--mmproj", tiny_gguf("mmproj"), "--no-warmup"]


def route(
    lab: Lab,
    *flags: object,
    kinds: Sequence[str],
    context: int = 4096,
    images: bool = True,
    **options: Any,
) -> AbstractContextManager[LiveServer]:
    """Start a router. Each model has its kind for a name, and with `images` a projector."""
    models = Path(tempfile.mkdtemp(dir=lab.directory))
    for kind in kinds:
        (models / kind).mkdir()
        (models / kind / f"{kind}.gguf").symlink_to(tiny_gguf(kind))
        if images:
            (models / kind / "mmproj.gguf").symlink_to(tiny_gguf("mmproj"))
    options["variables"] = {"LLAMA_CACHE": str(lab.directory), **options.get("variables", {})}
    usual = ("-c", context, "--no-warmup", *USUAL_FLAGS)
    return lab.serve("--models-dir", models, *usual, *flags, **options)


def draft_flags(lab: Lab, kind: str, length: int) -> list[object]:
    """Return the flags with which a tiny model always drafts `length` tokens."""
    model = ["-md", tiny_gguf(kind), "-td", 1, "-tbd", 1]
    if lab.environment.version == "8646":
        return [*model, "--draft-max", length, "--draft-p-min", 0]
    spec = ["--spec-type", "draft-simple", "--spec-draft-n-max", length, "--spec-draft-p-min", 0]
    return [*model, *spec]


def said(reply: Reply) -> str:
    """Return the text of a reply in any API, streamed or not."""
    texts: list[Any] = [reply.text]
    for event in reply.events:
        if not isinstance(event, dict):
            continue
        content = event.get("content")
        if isinstance(content, list):
            texts += [block.get("text", "") for block in content]
        else:
            texts.append(content)
        delta = event.get("delta")
        texts.append(delta.get("text") if isinstance(delta, dict) else delta)
    return "".join(text or "" for text in texts)


def is_whole(reply: Reply) -> bool:
    return reply.status == 200 and not reply.error and not reply.broken


def computed_so_far(server: LiveServer, model: str = "") -> int:
    """Return the prompt tokens that the server has computed, whoever sent them.

    This includes what the gateway sends by itself. The server needs --metrics.
    """
    metrics = server.get(f"/metrics?model={model}").events[0]
    return int(float(re.findall(r"^llamacpp:prompt_tokens_total (\S+)", metrics, re.MULTILINE)[0]))


def token_id(server: LiveServer, text: str) -> str:
    (token,) = server.post("/tokenize", {"content": text}).events[0]["tokens"]
    return str(token)
