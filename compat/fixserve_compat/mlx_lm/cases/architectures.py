"""Cases in which an answer changes in a batch, after a trim, with a draft or with --kv-bits."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.architectures.judging import scenes_hold
from fixserve_compat.mlx_lm import architectures
from fixserve_compat.mlx_lm.architectures import VARIABLES, tiny_architecture
from fixserve_compat.mlx_lm.inside.driver import (
    Host,
    alone,
    cache_module,
    load,
    new_store,
    prefilled,
)
from fixserve_compat.mlx_lm.inside.driver import some_characters as characters
from fixserve_compat.workloads.chunks import whole_chunks
from fixserve_compat.workloads.requests import matches_alone

_WITH_GEMMA_4 = ">=0.31.2"


def _attempt(lab: Lab, function: Any, architecture: str) -> Any:
    return lab.attempt(function, tiny_architecture(lab, architecture).path, variables=VARIABLES)


def start_together(folder: str) -> list[Any]:
    model = load(folder)
    prompts = [characters(count, count) for count in (40, 2, 23, 24)]
    host = Host(model)
    uids = [host.insert(prompt, 8) for prompt in prompts]
    host.finish()
    return [[host.output[uid] for uid in uids], [alone(model, prompt, 8) for prompt in prompts]]


def recurrent_prompts_of_unequal_length(lab: Lab) -> Evidence:
    """Four prompts start together, on models whose state takes no notice of padding."""
    for name in ("jamba", "baichuan_m1"):
        outcome = _attempt(lab, start_together, name)
        yield matches_alone(f"{name}: each gets its answer alone", outcome)


def gemma3n_in_a_batch(lab: Lab) -> Evidence:
    """Four prompts start together on Gemma 3n."""
    yield matches_alone("each gets its answer alone", _attempt(lab, start_together, "gemma3n"))


def trim_each_way(folder: str) -> list[float]:
    """Return the logits' gap to a cold run, for each place to diverge from a stored prompt."""
    import mlx.core as mx

    # Unpatched before 0.32, a chunk must be longer than the 256 rows by which a cache grows.
    text = json.loads(Path(folder, "config.json").read_text())["text_config"]
    longer = {"text_config": text | {"attention_chunk_size": 384}}
    model = import_module("mlx_lm.utils").load_model(Path(folder), model_config=longer)[0]
    tokens = characters(520)
    store = new_store()
    stored = prefilled(model, tokens[:512])
    model(mx.array([tokens[512:]]), cache=stored)
    store.insert_cache("model", tokens, stored)

    def gap(prompt: list[int]) -> float:
        cache, rest = store.fetch_nearest_cache("model", prompt)
        cold = model(mx.array([prompt]), cache=None)[0, -1]
        warm = model(mx.array([rest]), cache=cache)[0, -1]
        return mx.abs(warm - cold).max().item().real

    return [gap([*tokens[:kept], 3]) for kept in (100, 200, 382, 384, 500, 519)]


def edit_inside_a_chunk(lab: Lab) -> Evidence:
    """Llama 4 keeps one chunk's worth of rows, and a prompt leaves it at six places."""
    gaps = _attempt(lab, trim_each_way, "llama4")
    holds = not isinstance(gaps, str) and max(gaps) < 1e-3
    yield Check("each gets the cold logits", holds, str(gaps)[:300])


def positions_from_the_cache_length(lab: Lab) -> Evidence:
    """AFM 7 takes a row's position from the length of its batch's cache, padding included."""
    return scenes_hold(architectures, lab, tiny_architecture(lab, "afm7"), chats=False)


def draft_for_itself(folder: str) -> list[Any]:
    import mlx.core as mx

    model = load(folder)
    prompt = characters(20)
    cache = [layer for _ in range(2) for layer in cache_module().make_prompt_cache(model)]
    generate = import_module("mlx_lm.generate").speculative_generate_step
    steps = list(generate(mx.array(prompt), model, model, max_tokens=9, prompt_cache=cache))
    # Of every three tokens, two are drafts.
    right = zip(alone(model, prompt, 9), [True, True, False] * 3, strict=True)
    return [[(token, drafted) for token, _, drafted in steps], list(right)]


def gemma3n_as_its_own_draft(lab: Lab) -> Evidence:
    """Gemma 3n drafts for itself. Its last layers share the KV cache of earlier ones."""
    outcome = _attempt(lab, draft_for_itself, "gemma3n")
    yield matches_alone("it says what it says alone, and accepts every draft", outcome)


def gemma4_with_a_draft(lab: Lab) -> Evidence:
    """The server runs Gemma 4, whose last layers share a KV cache, with a draft model."""
    draft = ("--draft-model", tiny_architecture(lab, "llama").path)
    model = tiny_architecture(lab, "gemma4_text")
    return scenes_hold(architectures, lab, model, *draft, batches=False)


def generate_quantised(folder: str) -> list[Any]:
    """Return how far a quantised KV cache moves the logprobs, and the kinds of its layers."""
    import mlx.core as mx

    model = load(folder)
    prompt = characters(40)
    cache = cache_module().make_prompt_cache(model)
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0, "prompt_cache": cache}
    generate = import_module("mlx_lm.generate").generate_step
    _, exact = next(generate(mx.array(prompt), model))
    _, rounded = next(generate(mx.array(prompt), model, **options))
    kinds = sorted({type(layer).__name__ for layer in cache})
    return [mx.abs(exact - rounded).max().item(), kinds]


def quantised_beside_a_window(lab: Lab) -> Evidence:
    """Gemma 3 has full layers, which can be quantised, and sliding ones, which cannot."""
    outcome = _attempt(lab, generate_quantised, "gemma3_text")
    holds = not isinstance(outcome, str) and outcome[0] < 0.1 and "QuantizedKVCache" in outcome[1]
    yield Check("the full layers are quantised, and the answer is near", holds, str(outcome))


def gemma4_with_kv_bits(lab: Lab) -> Evidence:
    """The server runs Gemma 4, whose last layers share a KV cache, with --kv-bits."""
    flags = ("--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 0)
    model = tiny_architecture(lab, "gemma4_text")
    return scenes_hold(architectures, lab, model, *flags, within=0.1, batches=False)


CASES = [
    Case("mlx-lm.unpadded-prefill", recurrent_prompts_of_unequal_length),
    Case("mlx-lm.gemma3n-batches", gemma3n_in_a_batch),
    Case("mlx-lm.chunked-cache", whole_chunks),
    Case("mlx-lm.safe-trim", edit_inside_a_chunk),
    Case("mlx-lm.batch-probe", positions_from_the_cache_length),
    Case("mlx-lm.draft-cache-split", gemma3n_as_its_own_draft),
    Case("mlx-lm.draft-cache-split", gemma4_with_a_draft, versions=_WITH_GEMMA_4),
    Case("mlx-lm.kv-bits-layers", quantised_beside_a_window),
    Case("mlx-lm.kv-bits-layers", gemma4_with_kv_bits, versions=">=0.32"),
]
