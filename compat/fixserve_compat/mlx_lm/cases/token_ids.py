"""Cases with token ids that are corrupt, or of an unusual type."""

from importlib import import_module
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.cases.recovery import CULPRIT, among_neighbours, failed_with, resumes
from fixserve_compat.mlx_lm.inside import faults
from fixserve_compat.mlx_lm.inside.driver import Host, alone, load, some_tokens
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_lm.serving import serve
from fixserve_compat.workloads.requests import matches_alone, require


def _fails_alone(lab: Lab, fault: str) -> Evidence:
    with serve(lab, prepare=(faults.inject, fault)) as server:
        clean = require(server.post("/v1/completions", CULPRIT))
        reply, neighbours = among_neighbours(lab, server)
        yield failed_with("it ends in an error", reply, "invalid_model_output", streamed=True)
        yield Check("no bad token reached it", clean.text.startswith(reply.text), repr(reply.text))
        yield Check.equal("it was recomputed once", lab.log().count("BadTokenError while"), 2)
        yield from neighbours
        (lab.directory / faults.ARMED).unlink()
        again = server.post("/v1/completions", CULPRIT)
        yield Check.equal("nothing bad was cached", again.text, clean.text)


def huge_id(lab: Lab) -> Evidence:
    """The sampler returns an id above 2^31 for one request, every time."""
    return _fails_alone(lab, "huge id")


def nan_logits(lab: Lab) -> Evidence:
    """One request's logits turn to NaN, every time."""
    return _fails_alone(lab, "nan")


def id_past_the_vocabulary(lab: Lab) -> Evidence:
    """The sampler returns an id just past the vocabulary, once."""
    return resumes(lab, "id past the vocabulary")


def id_past_the_vocabulary_with_a_seed(lab: Lab) -> Evidence:
    """The sampler returns an id just past the vocabulary on the single path, once."""
    return resumes(lab, "id past the vocabulary", seed=1)


def nan_logits_with_a_seed(lab: Lab) -> Evidence:
    """Logits turn to NaN on the single path, once."""
    return resumes(lab, "nan", seed=1)


def with_other_integers(folder: str) -> list[list[list[int]]]:
    import mlx.core as mx
    import numpy as np

    model = load(folder)
    prompt = some_tokens(6)
    samplers: list[Any] = [
        lambda logprobs: np.argmax(np.array(logprobs), axis=-1),
        lambda logprobs: np.int64(mx.argmax(logprobs).item()),
        lambda logprobs: mx.argmax(logprobs, axis=-1).astype(mx.uint64),
        lambda logprobs: mx.argmax(logprobs, axis=-1).astype(mx.int32),
    ]
    host = Host(model)
    uids = [host.insert([np.int64(t) for t in prompt], 3, samplers=each) for each in samplers]
    uids.append(host.insert(np.array(prompt, np.uint16), 3))
    host.finish()
    outputs = [host.output[uid] for uid in uids]
    for sampler in samplers:
        generate_step = import_module("mlx_lm.generate").generate_step
        steps = generate_step(mx.array(prompt), model, sampler=sampler, max_tokens=3)
        outputs.append([token for token, logprobs in steps if logprobs[token].item() < 0])
    return [outputs, [alone(model, prompt, 3)] * len(outputs)]


def numpy_integers(lab: Lab) -> Evidence:
    """A host gives prompts and sampled ids as NumPy integers, or as MLX's other integer types."""
    outcome = lab.attempt(with_other_integers, tiny_model(lab, "dense"))
    yield matches_alone("every type gives the same tokens", outcome)


CASES = [
    Case("mlx-lm.token-int32", numpy_integers),
    *(
        Case("mlx-lm.token-int32", run, injected=True)
        for run in (
            huge_id,
            nan_logits,
            id_past_the_vocabulary,
            id_past_the_vocabulary_with_a_seed,
            nan_logits_with_a_seed,
        )
    ),
]
