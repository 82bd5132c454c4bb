"""Cases with models whose state cannot be rolled back."""

import threading
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_lm.inside.driver import alone, load, some_tokens
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_lm.serving import PATHS, serve
from fixserve_compat.workloads import chats
from fixserve_compat.workloads.requests import matches_alone

# A penalty below 1 makes the reply depend on which tokens the penalty saw.
SETTINGS = {"max_tokens": 5, "repetition_penalty": 0.8, "repetition_context_size": 4000}

# Cold runs go through nothing that fixserve wraps, and are the same on every release.
_references: dict[str, Any] = {}
_references_lock = threading.Lock()


def cold_runs(folder: str, conversations: list[chats.Messages]) -> list[list[Any]]:
    """Return the tokens of each prompt, and the text that it gets from an empty cache."""
    model, tokenizer = import_module("mlx_lm").load(folder)
    processors = import_module("mlx_lm.sample_utils").make_logits_processors(
        repetition_penalty=0.8, repetition_context_size=4000
    )
    prompts = [tokenizer.apply_chat_template(m, add_generation_prompt=True) for m in conversations]
    texts = []
    for prompt in prompts:
        detokenizer = tokenizer.detokenizer
        for token in alone(model, prompt, 5, processors):
            if token in tokenizer.eos_token_ids:
                break
            detokenizer.add_token(token)
        detokenizer.finalize()
        texts.append(detokenizer.text)
    return [prompts, texts]


def _scenes(lab: Lab, kind: str, path: str, *flags: object) -> Iterator[Check]:
    with _references_lock:
        if kind not in _references:
            conversations = [messages for _, messages in chats.scenes()]
            _references[kind] = lab.call(cold_runs, tiny_model(lab, kind), conversations)
    prompts, texts = _references[kind]
    with serve(lab, *flags, kind=kind) as server:
        ask = partial(server.chat, **SETTINGS, **PATHS[path])
        # The first fault is the evidence, and every scene after it would read all again.
        for check in chats.judge_scenes(ask, chats.dense_floors(prompts), texts):
            yield check
            if not check.holds:
                return


def hybrid_chat_on_the_batch_path(lab: Lab) -> Evidence:
    """A chat gets a next turn, is regenerated and edited, and takes turns with a new chat."""
    return _scenes(lab, "hybrid", "batch")


def hybrid_chat_on_the_single_path(lab: Lab) -> Evidence:
    """Chats are continued, edited and switched with a seed, which takes the single path."""
    return _scenes(lab, "hybrid", "single")


def sliding_chat_on_the_batch_path(lab: Lab) -> Evidence:
    """Chats are continued, edited and switched on a model with a sliding window."""
    return _scenes(lab, "sliding", "batch")


def sliding_chat_with_a_draft_model(lab: Lab) -> Evidence:
    """A sliding window's chats are edited beside a hybrid draft, whose state is restored too."""
    return _scenes(lab, "sliding", "single", "--draft-model", tiny_model(lab, "hybrid"))


def speculate(folder: str, draft_folder: str) -> list[list[int]]:
    import mlx.core as mx

    model = load(folder)
    prompt = some_tokens(60)

    def few_words(tokens: Any, logits: Any) -> Any:
        """Keep to three words, among which an unrelated draft model is sometimes right."""
        is_favoured = mx.arange(logits.shape[-1]) // 3 == 1000
        return mx.where(is_favoured, logits + 30, logits)

    steps = import_module("mlx_lm.generate").speculative_generate_step(
        mx.array(prompt),
        model,
        load(draft_folder),
        num_draft_tokens=3,
        max_tokens=24,
        logits_processors=[few_words],
    )
    return [[step[0] for step in steps], alone(model, prompt, 24, [few_words])]


def rejected_drafts(lab: Lab) -> Evidence:
    """Speculative decoding runs past a window of 64, and on a recurrent state."""
    for kind, draft in (("sliding", "hybrid"), ("hybrid", "sliding")):
        outcome = lab.attempt(speculate, tiny_model(lab, kind), tiny_model(lab, draft))
        yield matches_alone(f"the {kind} model says what it says without a draft", outcome)


CASES = [
    Case("mlx-lm.checkpoint-rescue", hybrid_chat_on_the_batch_path),
    Case("mlx-lm.checkpoint-rescue", hybrid_chat_on_the_single_path),
    Case("mlx-lm.checkpoint-rescue", sliding_chat_on_the_batch_path),
    Case("mlx-lm.checkpoint-rescue", sliding_chat_with_a_draft_model),
    Case("mlx-lm.draft-rollback", rejected_drafts),
]
