"""Gets answers from the library's own generator, each from an empty cache."""

from importlib import import_module
from typing import Any

from fixserve_compat.architectures.answers import KEPT, Step, rounding

# The part of a log-probability that rounding can reach, in units of the type's precision.
_FEWEST_UNITS = 2
_MOST_UNITS = 16


def step_of(token: int, logprobs: Any) -> Step:
    import mlx.core as mx

    logprobs = logprobs.reshape(-1)
    likeliest = mx.argsort(-logprobs)[:KEPT]
    ids = [str(rival.item()) for rival in likeliest]
    pairs = zip(ids, logprobs[likeliest].tolist(), strict=True)
    return {"token": str(token), "logprobs": dict(pairs)}


def rounding_of(logits: Any, pairs: list[tuple[list[Step], list[Step]]]) -> float:
    """Return how far rounding can move a logprob, from pairs of runs with other step sizes."""
    import mlx.core as mx

    largest_logit = mx.abs(logits).max()
    smallest_logprob = mx.abs(logits - mx.logsumexp(logits)).min()
    size = mx.maximum(largest_logit, smallest_logprob).item().real
    unit = mx.finfo(logits.dtype).eps * size
    return rounding(pairs, _FEWEST_UNITS * unit, _MOST_UNITS * unit)


def cold_runs(path: str, chats: list[Any], count: int) -> tuple[list[list[Step]], float]:
    """Return the answer to each chat, and how far rounding can move a logprob."""
    import mlx.core as mx

    model, tokenizer = import_module("mlx_lm").load(path)
    generate = import_module("mlx_lm.generate").generate_step

    def run(prompt: list[int], **options: Any) -> list[Step]:
        steps = generate(mx.array(prompt), model, max_tokens=count, **options)
        return [step_of(*step) for step in steps]

    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
    answers = [run(prompt) for prompt in prompts]
    cache = import_module("mlx_lm.models.cache").make_prompt_cache(model)
    logits = model(mx.array(prompts[:1]), cache=cache)[0, -1]
    if logits.dtype == mx.float32:
        return answers, 0.0
    again = [run(prompt, prefill_step_size=7) for prompt in prompts[:4]]
    return answers, rounding_of(logits, list(zip(again, answers, strict=False)))
