"""Starts llama-server on a tiny model, and reads its replies in every dialect."""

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
    """A projector that fits each tiny model, and gives a token for each 32 by 32 pixels."""
    return ["--mmproj", tiny_gguf("mmproj"), "--no-warmup"]


def route(
    lab: Lab,
    *flags: object,
    kinds: Sequence[str],
    context: int = 4096,
    images: bool = True,
    **options: Any,
) -> AbstractContextManager[LiveServer]:
    """In router mode. Each model has its kind for a name, and with `images` a projector."""
    models = Path(tempfile.mkdtemp(dir=lab.directory))
    for kind in kinds:
        (models / kind).mkdir()
        for name in (kind, "mmproj")[: 1 + images]:
            (models / kind / f"{name}.gguf").symlink_to(tiny_gguf(name))
    options["variables"] = {"LLAMA_CACHE": str(lab.directory), **options.get("variables", {})}
    usual = ("-c", context, "--no-warmup", *USUAL_FLAGS)
    return lab.serve("--models-dir", models, *usual, *flags, **options)


def draft_flags(lab: Lab, kind: str, length: int) -> list[object]:
    if lab.environment.version == "8646":
        return [
            "-md",
            tiny_gguf(kind),
            "-td",
            1,
            "-tbd",
            1,
            "--draft-max",
            length,
            "--draft-p-min",
            0,
        ]
    spec = ["--spec-type", "draft-simple", "--spec-draft-n-max", length, "--spec-draft-p-min", 0]
    return ["-md", tiny_gguf(kind), "-td", 1, "-tbd", 1, *spec]


def said(reply: Reply) -> str:
    """The text of a reply in any dialect, streamed or not."""
    texts: list[Any] = [reply.text]
    for event in (event for event in reply.events if isinstance(event, dict)):
        content, delta = event.get("content"), event.get("delta")
        texts += (
            [block.get("text", "") for block in content] if isinstance(content, list) else [content]
        )
        texts.append(delta.get("text") if isinstance(delta, dict) else delta)
    return "".join(text or "" for text in texts)


def is_whole(reply: Reply) -> bool:
    return reply.status == 200 and not reply.error and not reply.broken


def computed_so_far(server: LiveServer, model: str = "") -> int:
    """By the server's own count, which takes in whatever the gateway sends. Needs --metrics."""
    metrics = server.get(f"/metrics?model={model}").events[0]
    return int(float(re.findall(r"^llamacpp:prompt_tokens_total (\S+)", metrics, re.MULTILINE)[0]))


def token_id(server: LiveServer, text: str) -> str:
    (token,) = server.post("/tokenize", {"content": text}).events[0]["tokens"]
    return str(token)
