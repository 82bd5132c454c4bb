"""Adapts mlx-vlm to the check of architectures, with each vision family and SmolVLM."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fixserve_compat import Lab, Reply
from fixserve_compat.architectures.answers import ASKED, Step, steps_by_text
from fixserve_compat.architectures.scenes import LONGEST_REPLY, Client
from fixserve_compat.architectures.subject import ColdRuns, Model, Recipe
from fixserve_compat.mlx_lm.architectures import VARIABLES, ZOO_SOURCE
from fixserve_compat.mlx_lm.models import download
from fixserve_compat.mlx_vlm import cold_runs as library
from fixserve_compat.mlx_vlm import families, serving, smolvlm, tiny
from fixserve_compat.workloads.chats import Messages, text_only
from fixserve_compat.workloads.images import data_url

_GATHER_SECONDS = 0.1


def recipes(lab: Lab) -> dict[str, Recipe]:
    folders = {name: partial(tiny_family, name=name) for name in families.VISION}

    def model(name: str, folder: Any, lab: Lab) -> list[Model]:
        path = folder(lab)
        return [Model(name, path, lab.call(families.layout, path), 3 if name == "gemma4" else 1)]

    every = {**folders, "gemma4": serving.tiny_gemma, "SmolVLM-256M": _smolvlm}
    return {name: partial(model, name, folder) for name, folder in every.items()}


def tiny_family(lab: Lab, name: str) -> str:
    from fixserve_compat.installs.store import cached

    def build(folder: Path) -> None:
        lab.call(families.write_model, str(folder), name, variables=VARIABLES)

    recipe = lab.environment.version + Path(families.__file__).read_text() + ZOO_SOURCE
    return str(cached(f"tiny-{name}", recipe, build))


def _smolvlm(lab: Lab) -> str:
    from fixserve_compat.installs.store import cached

    def build(folder: Path) -> None:
        source = download(lab, *smolvlm.FILES, repository=smolvlm.REPOSITORY)
        lab.call(smolvlm.write_model, str(folder), source)

    return str(cached("smolvlm", Path(smolvlm.__file__).read_text(), build))


def _image_files(lab: Lab) -> list[str]:
    return [str(Path(serving.tiny_gemma(lab), name)) for name in tiny.IMAGES]


def _as_seen(model: Model, messages: Messages) -> Messages:
    return messages if model.sees_images else text_only(messages)


@contextmanager
def serve(lab: Lab, model: Model, *flags: object) -> Iterator[Client]:
    from fixserve.host.selection import covers

    if covers("<0.6", lab.environment.version):
        raise RuntimeError("this release's server gives no log-probabilities")
    urls = [data_url(Path(file).read_bytes()) for file in _image_files(lab)]

    def with_images(message: dict[str, Any]) -> dict[str, Any]:
        images = ({"type": "image_url", "image_url": {"url": urls[n]}} for n in message["images"])
        text = {"type": "text", "text": message["content"]}
        return {"role": message["role"], "content": [*images, text]}

    def body(messages: Messages) -> dict[str, Any]:
        parts = [with_images(m) if "images" in m else m for m in _as_seen(model, messages)]
        settings = {"temperature": 0, "logprobs": True, "top_logprobs": ASKED}
        return {"model": model.path, "messages": parts, "enable_thinking": False, **settings}

    # `prefix-cache` would turn the cache on in this way, but it needs the gateway.
    cache = {"APC_ENABLED": "1", "APC_DISK_ENABLED": "0"} if lab.patched else {}
    options: dict[str, Any] = {
        "variables": VARIABLES | cache,
        "seconds": model.seconds,
        "prepare": (library.gather_requests, _GATHER_SECONDS),
    }
    with serving.serve(lab, "--top-logprobs-k", ASKED, *flags, model=model.path, **options) as live:
        yield Client(live, body, scale=model.scale)


def steps(reply: Reply) -> list[Step]:
    return steps_by_text(reply.logprobs)


def cold_runs(lab: Lab, model: Model, chats: list[Messages]) -> ColdRuns:
    arguments = (
        model.path,
        [_as_seen(model, chat) for chat in chats],
        LONGEST_REPLY,
        _image_files(lab),
    )
    return ColdRuns(
        *lab.unpatched_call(library.cold_runs, *arguments, variables=VARIABLES, seconds=None)
    )
