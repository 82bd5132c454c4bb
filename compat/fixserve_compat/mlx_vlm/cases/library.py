"""Cases with the stops, caches, penalties and token ids of a program that uses the library."""

from importlib import import_module
from itertools import count
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.cases.caches import (
    row_shorter_than_its_offset,
    wrapped_over_long_and_empty_rows,
)
from fixserve_compat.mlx_vlm.host import Host, generation
from fixserve_compat.mlx_vlm.serving import tiny_gemma
from fixserve_compat.workloads.requests import APPLE, WORDS, matches_alone, words


def run_with_stops(folder: str, shared: bool) -> list[Any]:
    """Dictate two rows through the sampler, and return what they got and what is right.

    The first row holds the stop. The second has only the stop's last token.
    """
    import mlx.core as mx

    apple, banana, cherry, date = list(WORDS)[:4]
    scripts = [[date, apple, banana, cherry], [date, cherry, banana, apple]]
    steps = count()

    def dictate(logprobs: Any) -> Any:
        position = min(next(steps), 3)
        return mx.array([script[position] for script in scripts[-len(logprobs) :]])

    host = Host(folder)
    rows: list[tuple[str, list[str]]] = [(words(3), []), (words(3, 1), [])]
    if shared:
        host.start(sampler=dictate, stop_tokens=["apple banana"])
        host.insert(rows, [4, 4])
    else:
        host.start(sampler=dictate)
        host.insert(rows, [4, 4], stop_sequences=[[[apple, banana]], ["apple banana"]])
    host.finish()
    return [[host.output[0], host.output[1], host.endings[0]], [scripts[0][:3], scripts[1], "stop"]]


def stop_of_several_tokens(lab: Lab) -> Evidence:
    """A stop of two tokens is set for the whole generator, and then for each sequence."""
    for shared in (True, False):
        outcome = lab.attempt(run_with_stops, tiny_gemma(lab), shared)
        yield matches_alone("only the row that says it stops", outcome)


def sizes_of_caches() -> list[Any]:
    import mlx.core as mx

    caches = import_module("mlx_vlm.models.cache")
    seen = []
    kinds = [
        getattr(caches, n) for n in ("SlidingWindowCache", "StaticKVCache") if hasattr(caches, n)
    ]
    for kind in kinds:
        cache = kind(8)
        seen.append([cache.nbytes, cache.empty()])
        cache.update_and_fetch(*[mx.ones((1, 2, 3, 4))] * 2)
        seen.append([cache.nbytes, cache.empty()])
    return [seen, [[0, True], [2 * 2 * 8 * 4 * 4, False]] * len(kinds)]


def cache_sizes(lab: Lab) -> Evidence:
    """SlidingWindowCache and StaticKVCache give nbytes and empty(), where a release has them."""
    yield matches_alone("they tell the truth", lab.attempt(sizes_of_caches))


def has_own_caches() -> bool:
    kind = import_module("mlx_vlm.models.cache").BatchKVCache
    return bool(kind.__module__.startswith("mlx_vlm"))


def own_cache_rows(lab: Lab) -> Evidence:
    """mlx-lm's cases of merge, extend and extract run on mlx-vlm's copies of those classes."""
    if lab.call(has_own_caches):
        yield from wrapped_over_long_and_empty_rows(lab)
        yield from row_shorter_than_its_offset(lab)
    else:
        yield Check.equal("it uses mlx-lm's classes", lab.environment.version, "0.4.3")


def tokens_shown(folder: str, way: str) -> list[int]:
    """Return how many tokens a processor is shown first, and how many the prompt has."""
    host = Host(folder)
    shown = []
    options: dict[str, Any] = {"max_tokens": 2, "temperature": 0}
    prompt = host.prompt(words(12))
    if way == "in steps":
        # Gemma 4's first release cannot do that with per-layer inputs or shared layers.
        host.model.no_chunked_prefill = False
        options["prefill_step_size"] = 4
        text = host.model.language_model.model
        if not hasattr(host.vlm, "PromptCacheState"):
            text.hidden_size_per_layer_input = 0
            text.layers = text.layers[:2]
            host.model.language_model.config.num_hidden_layers = 2
    elif hasattr(host.vlm, "PromptCacheState"):
        options["prompt_cache_state"] = host.vlm.PromptCacheState()
        list(host.vlm.stream_generate(host.model, host.processor, prompt[:-12], **options))

    def note(tokens: Any, logits: Any) -> Any:
        shown.append(len(tokens))
        return logits

    list(
        host.vlm.stream_generate(
            host.model, host.processor, prompt, logits_processors=[note], **options
        )
    )
    return [shown[0], len(host.processor.tokenizer.encode(prompt))]


def processors_see_the_prompt(lab: Lab) -> Evidence:
    """A prompt is prefilled in steps, and then one comes partly from a cache."""
    for way in ("in steps", "cached"):
        yield matches_alone(
            f"{way}: a processor sees all of it", lab.attempt(tokens_shown, tiny_gemma(lab), way)
        )


def run_with_ids(folder: str, token: int, batched: bool) -> Any:
    import mlx.core as mx
    import numpy as np

    def sampler(logprobs: Any) -> Any:
        if token == APPLE:
            return np.full(len(logprobs), token, np.int64)
        return mx.full(len(logprobs), token, mx.uint32)

    host = Host(folder)
    if batched:
        host.start(sampler=sampler)
        host.insert([("Hi", [])], [3])
        host.finish()
        return host.output[0]
    steps = generation().generate_step(
        host.inputs("Hi")["input_ids"], host.model, None, None, sampler=sampler, max_tokens=3
    )
    return [step[0] for step in steps]


def token_ids(lab: Lab) -> Evidence:
    """A sampler returns NumPy integers, and then an id past the vocabulary."""
    for batched in (True, False):
        outcome = lab.attempt(run_with_ids, tiny_gemma(lab), APPLE, batched)
        yield Check.equal(f"batched {batched}: NumPy ids work", outcome, [APPLE] * 3)
        outcome = lab.attempt(run_with_ids, tiny_gemma(lab), 49159, batched)
        yield Check(f"batched {batched}: a bad id raises", "BadTokenError" in outcome, str(outcome))


CASES = [
    Case("mlx-vlm.stop-sequences", stop_of_several_tokens),
    Case("mlx-vlm.cache-sizes", cache_sizes),
    Case("mlx-vlm.cache-merge-guard", own_cache_rows),
    Case("mlx-vlm.token-buffer-seed", processors_see_the_prompt),
    Case("mlx-vlm.token-int32", token_ids, injected=True),
]
