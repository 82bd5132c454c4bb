"""Answers that depend on the wrong thing: the model's name, or a seed that nobody gave."""

import json
from importlib import import_module
from pathlib import Path

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_vlm.serving import ask, question, serve, tiny_gemma
from fixserve_compat.workloads.requests import require, unseeded_replies_differ, words


def write_adapter(folder: str, name: str) -> None:
    import mlx.core as mx
    from mlx.utils import tree_flatten

    Path(name).mkdir()
    Path(name, "adapter_config.json").write_text(json.dumps({"rank": 4, "alpha": 4.0}))
    file, load = f"{name}/adapters.safetensors", import_module("mlx_vlm").load
    mx.save_safetensors(file, {"none": mx.zeros(1)})
    base, adapted = (dict(tree_flatten(load(folder, a)[0].parameters())) for a in (None, name))
    mx.random.seed(0)
    added = {k: w for k, w in adapted.items() if k not in base and not k.endswith(".weight")}
    mx.save_safetensors(file, {k: 0.2 * mx.random.normal(w.shape) for k, w in added.items()})


def adapter_under_every_name(lab: Lab) -> Evidence:
    """The server starts on a link to the model. One prompt is asked for under each name."""
    folder, body = tiny_gemma(lab), question(lab, words(6), max_tokens=12)
    lab.unpatched_call(write_adapter, folder, "own")
    (lab.directory / "link").symlink_to(folder)
    with serve(lab, "--adapter-path", "own", model="link") as server:
        named = ({"model": "link", "adapter_path": path} for path in ("own", None))
        right, base = (require(ask(server, body | fields)).text for fields in named)
        yield Check("a null asks for the base model", base != right, f"{base!r} and {right!r}")
        for name in (folder, "link"):
            reply = ask(server, body | {"model": name})
            yield Check.equal(f"{name} has the adapter", reply.text, right)


def replies_without_a_seed(lab: Lab) -> Evidence:
    """Alone, together, and after a request with a seed."""
    body = question(lab, "Hi", temperature=1.0, max_tokens=16)
    with serve(lab) as server:
        checks = list(unseeded_replies_differ(lambda **seed: ask(server, body | seed)))
    # Before 0.5 the server takes no notice of a seed.
    yield from checks[: 2 if lab.environment.version.startswith("0.4.") else None]


CASES = [
    Case("mlx-vlm.default-adapter", adapter_under_every_name),
    Case("mlx-vlm.fresh-randomness", replies_without_a_seed),
]
