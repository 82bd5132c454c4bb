"""Cases in which an answer depends on the model's name, or on an earlier request's seed."""

import json
import shutil
from functools import partial
from importlib import import_module
from pathlib import Path

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.inside.driver import alone
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_lm.serving import serve
from fixserve_compat.workloads.requests import ONLY_WORDS, require, unseeded_replies_differ, words

_PROMPT = words(12)
_LORA = {"rank": 4, "scale": 20.0, "dropout": 0.0, "keys": ["self_attn.v_proj"]}


def write_adapters(folder: str, names: list[str]) -> list[list[int]]:
    """Write random adapters. Return the cold answer with each, and then the base model's."""
    import mlx.core as mx

    for number, name in enumerate(names):
        Path(name).mkdir()
        config = {"num_layers": 4, "fine_tune_type": "lora", "lora_parameters": _LORA}
        Path(name, "adapter_config.json").write_text(json.dumps(config))
        mx.random.seed(number)
        weights = {
            f"model.layers.{layer}.self_attn.v_proj.lora_{part}": 0.05 * mx.random.normal(shape)
            for layer in range(4)
            for part, shape in (("a", (64, 4)), ("b", (4, 64)))
        }
        mx.save_safetensors(f"{name}/adapters.safetensors", weights)
    loaded = (import_module("mlx_lm").load(folder, adapter_path=name) for name in (*names, None))
    return [alone(model, tokenizer.encode(_PROMPT), 6) for model, tokenizer in loaded]


def adapter_under_every_name(lab: Lab) -> Evidence:
    """The server starts on a link to the model. One prompt is asked for under each name."""
    folder = tiny_model(lab, "dense")
    own, other, base = lab.unpatched_call(write_adapters, folder, ["own", "other"])
    if len({tuple(own), tuple(other), tuple(base)}) < 3:
        raise RuntimeError("the adapters do not change the answer")
    (lab.directory / "link").symlink_to(folder)
    off = lab.without("mlx-lm.model-names")  # which would give them all one name
    with lab.serve("--model", "link", "--adapter-path", "own", variables=off) as server:
        ask = partial(server.complete, _PROMPT, max_tokens=6, logprobs=True)
        for name in ("default_model", "link", folder, f"{folder}/"):
            yield Check.equal(f"{name} has the adapter", ask(model=name).tokens, own)
            reply = ask(model=name, adapters="other")
            yield Check.equal(f"{name} takes a request's own", reply.tokens, other)
        reply = ask(model=tiny_model(lab, "hybrid"))
        yield Check("another model does not get it", reply.ok, str(reply))


def adapter_with_new_weights(lab: Lab) -> Evidence:
    """While the base model is in use, the adapter's file is replaced."""
    folder = tiny_model(lab, "dense")
    _, other, _ = lab.unpatched_call(write_adapters, folder, ["own", "other"])
    with serve(lab) as server:
        ask = partial(server.complete, _PROMPT, model=folder, max_tokens=6, logprobs=True)
        require(ask(adapters="own"))
        require(ask())
        weights = "adapters.safetensors"
        shutil.copyfile(lab.directory / "other" / weights, lab.directory / "own" / weights)
        yield Check.equal("it gives the new weights' answer", ask(adapters="own").tokens, other)


def replies_without_a_seed(lab: Lab) -> Evidence:
    """Requests without a seed come alone, together, and after a request with a seed."""
    with serve(lab) as server:
        ask = partial(server.complete, "Hi", max_tokens=16, temperature=1.0, **ONLY_WORDS)
        yield from unseeded_replies_differ(ask)


CASES = [
    Case("mlx-lm.adapter-cache", adapter_with_new_weights),
    Case("mlx-lm.default-adapter", adapter_under_every_name),
    Case("mlx-lm.fresh-randomness", replies_without_a_seed),
]
