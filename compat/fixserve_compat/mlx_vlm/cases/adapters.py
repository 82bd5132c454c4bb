"""Cases in which an answer depends on the model's name, or on a seed that nobody gave."""

import json
from importlib import import_module
from pathlib import Path

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_vlm.serving import ask, question, serve, tiny_gemma
from fixserve_compat.workloads.requests import require, unseeded_replies_differ, words


def write_adapter(folder: str, name: str) -> None:
    """Write a random LoRA adapter for the model in `folder`."""
    import mlx.core as mx
    from mlx.utils import tree_flatten

    Path(name).mkdir()
    Path(name, "adapter_config.json").write_text(json.dumps({"rank": 4, "alpha": 4.0}))
    file = f"{name}/adapters.safetensors"
    load = import_module("mlx_vlm").load
    mx.save_safetensors(file, {"none": mx.zeros(1)})
    # Loading an empty adapter shows which weights it should have.
    base = dict(tree_flatten(load(folder, None)[0].parameters()))
    adapted = dict(tree_flatten(load(folder, name)[0].parameters()))
    mx.random.seed(0)
    weights = {
        key: 0.2 * mx.random.normal(weight.shape)
        for key, weight in adapted.items()
        if key not in base and not key.endswith(".weight")
    }
    mx.save_safetensors(file, weights)


def adapter_under_every_name(lab: Lab) -> Evidence:
    """The server starts on a link to the model. One prompt is asked for under each name."""
    folder = tiny_gemma(lab)
    body = question(lab, words(6), max_tokens=12)
    lab.unpatched_call(write_adapter, folder, "own")
    (lab.directory / "link").symlink_to(folder)
    with serve(lab, "--adapter-path", "own", model="link") as server:
        right = require(ask(server, body | {"model": "link", "adapter_path": "own"})).text
        base = require(ask(server, body | {"model": "link", "adapter_path": None})).text
        yield Check("a null asks for the base model", base != right, f"{base!r} and {right!r}")
        for name in (folder, "link"):
            reply = ask(server, body | {"model": name})
            yield Check.equal(f"{name} has the adapter", reply.text, right)


def replies_without_a_seed(lab: Lab) -> Evidence:
    """Requests without a seed come alone, together, and after a request with a seed."""
    body = question(lab, "Hi", temperature=1.0, max_tokens=16)
    with serve(lab) as server:
        checks = list(unseeded_replies_differ(lambda **seed: ask(server, body | seed)))
    if lab.environment.version.startswith("0.4."):
        checks.pop()  # The last check needs a seed, which the server ignores before 0.5.
    yield from checks


CASES = [
    Case("mlx-vlm.default-adapter", adapter_under_every_name),
    Case("mlx-vlm.fresh-randomness", replies_without_a_seed),
]
