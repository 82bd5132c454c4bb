"""Adapts mlx-lm to the check of architectures, with a tiny model for each config in its tests."""

import inspect
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from packaging.version import Version

from fixserve_compat import Lab, Reply
from fixserve_compat.architectures.answers import ASKED, Step
from fixserve_compat.architectures.scenes import LONGEST_REPLY, Client
from fixserve_compat.architectures.subject import ColdRuns, Model, Recipe
from fixserve_compat.mlx_lm.models import newest_mlx_lm
from fixserve_compat.mlx_lm.serving import PATHS
from fixserve_compat.mlx_lm.zoo import characters, random_models, shrinking, upstream_configs
from fixserve_compat.mlx_lm.zoo import cold_runs as library
from fixserve_compat.workloads.chats import Messages, text_only

# On the CPU, MLX runs a C++ compiler for each function that it compiles.
VARIABLES = {"MLX_DISABLE_COMPILE": "1"} if sys.platform == "linux" else {}
# These are also checked as they are published: in bfloat16, at 4 bits.
_ALSO_QUANTISED = ("qwen3_5", "llama", "gemma3_text", "olmo_hybrid")
# Earlier releases drop rows of the first one's chunks, and misplace the second one's queries.
_MENDED_IN_0_32 = ("llama4", "gemma3n")
ZOO_SOURCE = "".join(inspect.getsource(module) for module in (characters, random_models, shrinking))


def recipes(lab: Lab) -> dict[str, Recipe]:
    configs = _test_configs(lab)
    found: dict[str, Recipe] = {
        name: partial(_build, name, configs[name], None) for name in configs
    }
    for name in _ALSO_QUANTISED:
        if configs.get(name):
            found[f"{name}-4bit"] = partial(_build, name, configs[name], 4)
    return found


def tiny_architecture(lab: Lab, name: str) -> Model:
    """Return the first tiny model of an architecture."""
    return recipes(lab)[name](lab)[0]


def _test_configs(lab: Lab) -> dict[str, list[dict[str, Any]]]:
    """Return the configs that this release's own tests have for each architecture."""
    from fixserve_compat.installs.sdists import Sdist
    from fixserve_compat.installs.store import cached

    version = lab.environment.version

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="fixserve-") as scratch:
            tests = Sdist.find([f"mlx-lm=={version}"]).unpack(Path(scratch)) / "tests"
            configs = lab.unpatched_call(upstream_configs.collect, str(tests))
        (folder / "configs.json").write_text(json.dumps(configs))

    folder = cached("mlx-lm-configs", version + Path(upstream_configs.__file__).read_text(), fill)
    return dict(json.loads((folder / "configs.json").read_text()))


def _build(architecture: str, configs: list[Any], bits: int | None, lab: Lab) -> list[Model]:
    """Return a tiny model for each layout of caches that an architecture has."""
    from fixserve_compat.installs.store import cached

    if not configs:
        raise RuntimeError("mlx-lm's tests have no config for it")
    name = f"{architecture}-{bits}bit" if bits else architecture

    def fill(folder: Path) -> None:
        layouts = lab.unpatched_call(
            random_models.tiny_configs, architecture, configs, variables=VARIABLES
        )
        for number, config in enumerate(layouts.values()):
            target = folder / str(number)
            target.mkdir()
            lab.unpatched_call(
                random_models.write_model, str(target), config, bits, variables=VARIABLES
            )
        (folder / "layouts.json").write_text(json.dumps(list(layouts)))

    folder = cached(f"zoo-{name}", repr((lab.environment.version, configs, ZOO_SOURCE)), fill)
    return [
        Model(f"{name} ({number + 1})" if number else name, str(folder / str(number)), layout)
        for number, layout in enumerate(json.loads((folder / "layouts.json").read_text()))
    ]


@contextmanager
def serve(lab: Lab, model: Model, *flags: object) -> Iterator[Client]:
    def body(messages: Messages) -> dict[str, Any]:
        settings = {"temperature": 0, "logprobs": True, "top_logprobs": ASKED}
        return {"messages": text_only(messages), **settings}

    options: dict[str, Any] = {"variables": VARIABLES, "seconds": model.seconds}
    with lab.serve("--model", model.path, *flags, **options) as server:
        # Old releases write all of it, whether or not its client is there.
        doorstop = {"max_tokens": 300, **PATHS["single"]}
        yield Client(server, body, PATHS, doorstop, scale=model.scale)


def steps(reply: Reply) -> list[Step]:
    """Return each step of a greedy reply, with the likeliest token as the one that was written.

    Unpatched, an entry's id is any of its top tokens. Of equals, the lowest id is sampled.
    """
    found: list[Step] = []
    for entry in reply.logprobs:
        ranked = sorted(entry["top_logprobs"], key=lambda top: (-top["logprob"], top["id"]))
        logprobs = {str(top["id"]): top["logprob"] for top in ranked}
        found.append({"token": str(ranked[0]["id"]), "logprobs": logprobs})
    return found


def cold_runs(lab: Lab, model: Model, chats: list[Messages]) -> ColdRuns:
    plain = [text_only(chat) for chat in chats]
    arguments = (model.path, plain, LONGEST_REPLY)
    with newest_mlx_lm() if _is_wrong_when_cold(lab, model) else nullcontext(lab) as reference:
        runs = reference.unpatched_call(
            library.cold_runs, *arguments, variables=VARIABLES, seconds=None
        )
    return ColdRuns(*runs)


def _is_wrong_when_cold(lab: Lab, model: Model) -> bool:
    """Return whether this release's own cold run is no measure for the model."""
    config = json.loads(Path(model.path, "config.json").read_text())
    is_old = Version(lab.environment.version) < Version("0.32")
    return is_old and config.get("model_type") in _MENDED_IN_0_32
