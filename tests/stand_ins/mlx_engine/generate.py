from types import SimpleNamespace

from mlx_engine import cache_wrapper  # noqa: F401
from mlx_engine.model_kit.batched_model_kit import BatchedModelKit


def load_model(folder, **_):
    return BatchedModelKit(folder)


def create_sampler(top_k):
    return lambda scores: scores.argmax(-1)


def create_generator(kit, prompt, **options):
    return _batched_generation(kit, prompt, **options)


def _batched_generation(model_kit, prompt, *, prompt_progress_reporter=None, **options):
    sampler = create_sampler(options.get("top_k"))
    for each in model_kit.generate(prompt, options, sampler=sampler):
        yield SimpleNamespace(tokens=[SimpleNamespace(id=each.token, logprob=each.token_logprob)])


def _sequential_generation(model_kit, *, prompt_progress_reporter=None):
    raise NotImplementedError("this stand-in always batches")


def _sequential_gen_abort_handler():
    raise NotImplementedError("this stand-in always batches")


def setup_repetition_logits_processors():
    raise NotImplementedError("this stand-in always batches")
