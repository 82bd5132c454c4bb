"""Cases in which the rows of a batch do not get the answers that they would get alone."""

import random
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.harness import passes
from fixserve_compat.mlx_vlm.host import Host
from fixserve_compat.mlx_vlm.serving import serve, tiny_gemma
from fixserve_compat.mlx_vlm.tiny import IMAGES
from fixserve_compat.workloads import fairness
from fixserve_compat.workloads.requests import matches_alone, words

Row = tuple[str, list[str]]


def _rows(count: int, chance: random.Random) -> list[Row]:
    """Return random rows. Some are longer than the sliding window, and every third has no image."""
    return [
        (words(chance.choice([1, 4, 9, 40]), row), chance.sample(list(IMAGES), row % 3))
        for row in range(count)
    ]


def _unlike_the_last(tokens: Any, logits: Any) -> Any:
    """Shift the logits by an amount that depends on the sequence's first and latest tokens."""
    import mlx.core as mx

    return mx.roll(logits, (tokens[-1] + tokens[0] + len(tokens)).item() % 7, axis=-1)


def _run_mixed(host: Host, size: int, own_settings: bool) -> list[Any]:
    """Start half the rows together, and let the others join one by one while those run.

    Return the tokens of each row that is not sampled at random, and those that it gets alone.
    """
    import mlx.core as mx

    chance = random.Random(size)
    rows = _rows(size, chance)
    counts = [chance.randint(3, 9) for _ in range(size)]
    chance.shuffle(rows)
    samplers: list[Any] = [None, lambda scores: mx.argmin(scores, axis=-1), mx.random.categorical]
    samplers = [samplers[row % 3] if own_settings else None for row in range(size)]
    processors = [[_unlike_the_last] if own_settings and row % 2 else [] for row in range(size)]
    host.start(prefill_batch_size=3)
    half = max(size // 2, 2)
    for part in (slice(half), *(slice(row, row + 1) for row in range(half, size))):
        own = {}
        if own_settings:
            own = {"samplers": samplers[part], "logits_processors": processors[part]}
        host.insert(rows[part], counts[part], **own)
        host.step()
        host.step()
    host.finish()
    judged = [row for row in range(size) if samplers[row] is not mx.random.categorical]
    right = [host.alone(*rows[row], counts[row], processors[row], samplers[row]) for row in judged]
    return [[host.output[row] for row in judged], right]


def run_all(folder: str, sizes: list[int], own_settings: bool) -> list[Any]:
    host = Host(folder)
    return [_run_mixed(host, size, own_settings) for size in sizes]


def _mixed(lab: Lab, sizes: range, own_settings: bool) -> Evidence:
    outcomes = lab.attempt(run_all, tiny_gemma(lab), list(sizes), own_settings)
    for index, size in enumerate(sizes):
        outcome = outcomes if isinstance(outcomes, str) else outcomes[index]
        yield matches_alone(f"in a batch of {size}, each row gets its answer alone", outcome)


def mixed_batches(lab: Lab) -> Evidence:
    """Batches of 2 to 8 mix text, images of four sizes, lengths, samplers and processors."""
    return _mixed(lab, range(2, 9), True)


def rows_of_unequal_length(lab: Lab) -> Evidence:
    """A batch of 8 mixes text, images and lengths, with the arguments that upstream has."""
    return _mixed(lab, range(8, 9), False)


def run_batch_generate(folder: str, texts: list[str], images: list[str]) -> list[Any]:
    host = Host(folder)
    options = {"prompts": texts, "max_tokens": 6, "group_by_shape": False}
    batch = host.vlm.batch_generate(
        host.model, host.processor, host.paths(images) or None, **options
    )
    alone = (host.alone(text, images[row : row + 1], 6) for row, text in enumerate(texts))
    right = [host.processor.tokenizer.decode(tokens).strip() for tokens in alone]
    return [[text.strip() for text in batch.texts], right]


def padded_prompts(lab: Lab) -> Evidence:
    """`batch_generate` pads prompts of unequal length, with and without images."""
    texts = [words(9), words(1, 2), words(40, 3)]
    for images in ([], ["square.png"] * 3):
        outcome = lab.attempt(run_batch_generate, tiny_gemma(lab), texts, images)
        yield matches_alone(f"{len(images)} images: each row gets its answer alone", outcome)


def query_positions(lab: Lab) -> Evidence:
    """Two prompts have one length, so that only their positions can go wrong."""
    outcome = lab.attempt(run_batch_generate, tiny_gemma(lab), [words(6), words(6, 1)], [])
    yield matches_alone("each row gets its answer alone", outcome)


def images_of_different_sizes(lab: Lab) -> Evidence:
    """Two rows have images that differ in shape and have as many tokens."""
    outcome = lab.attempt(
        run_batch_generate, tiny_gemma(lab), [words(6)] * 2, ["wide.jpg", "tall.png"]
    )
    yield matches_alone("each row gets its answer alone", outcome)


def scatter_too_few(folder: str) -> str:
    import mlx.core as mx

    host = Host(folder)
    inputs = host.inputs("Hi", ["square.png"])
    host.embed(inputs | {"input_ids": mx.concatenate([inputs["input_ids"]] * 2)})
    return "the second row was given the first row's image"


def row_without_its_image(lab: Lab) -> Evidence:
    """Two rows have placeholders, and only the first has an image."""
    outcome = lab.attempt(scatter_too_few, tiny_gemma(lab))
    yield Check("it is refused", outcome.startswith("ValueError"), outcome)


def prompt_beside_a_stream(lab: Lab) -> Evidence:
    """A prompt arrives while a reply is streamed. Each token is made to take 2 ms to read."""
    model_class = "mlx_vlm.models.gemma4.language:LanguageModel"
    prepare = (passes.inject, model_class, fairness.SECONDS_A_PASS, fairness.SECONDS_A_TOKEN)
    with serve(lab, prepare=prepare) as server:
        yield from fairness.prompt_beside_a_stream(lab, server, tiny_gemma(lab))


CASES = [
    Case("mlx-vlm.fair-prefill", prompt_beside_a_stream, injected=True, versions=">=0.5"),
    Case("mlx-vlm.sequence-settings", mixed_batches),
    Case("mlx-vlm.batch-padding", rows_of_unequal_length),
    Case("mlx-vlm.batch-padding", padded_prompts),
    Case("mlx-vlm.gemma4-rows", query_positions),
    Case("mlx-vlm.gemma4-rows", images_of_different_sizes),
    Case("mlx-vlm.gemma4-rows", row_without_its_image),
]
