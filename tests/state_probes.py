"""Programs that use llama-cpp-python's low-level API. They run in its process."""

import ctypes
import random
from pathlib import Path

from fixserve_compat.llama_cpp import inside
from fixserve_compat.llama_cpp.serving import load
from fixserve_compat.workloads.images import with_image
from fixserve_compat.workloads.requests import words

PROMPT = list(range(1000, 1300))


def set_control_vector(llama, seed):
    import llama_cpp

    generator = random.Random(seed)
    size = 3 * llama.n_embd()
    values = (ctypes.c_float * size)(*(generator.gauss(0, 0.3) for _ in range(size)))
    llama_cpp.llama_apply_adapter_cvec(llama.ctx, values, size, llama.n_embd(), 1, 3)


def answers_under_control_vectors(path):
    """Let two conversations take turns, and reset the model at each change of control vector."""
    import llama_cpp

    llama = load(path)
    llama.set_cache(llama_cpp.LlamaRAMCache())
    answers = []
    expected = []
    for seed in (1, 2):
        set_control_vector(llama, seed)
        llama.reset()
        fresh = load(path)
        set_control_vector(fresh, seed)
        for prompt in (PROMPT, PROMPT[::-1]):
            reply = llama.create_completion(prompt, max_tokens=6, temperature=0)
            answers.append(reply["choices"][0]["text"])
            expected.append(fresh.detokenize(inside.cold(fresh, prompt)).decode(errors="ignore"))
    return answers, expected


def state_under_another_adapter(model, adapter):
    base = load(model)
    prompt = base.tokenize(words(30).encode())
    without = inside.greedy(base, prompt)
    tuned = load(model, lora_path=adapter)
    tuned.load_state(base.save_state())
    answer = inside.greedy(tuned, prompt)
    return answer, inside.cold(load(model, lora_path=adapter), prompt), without


def with_own_decode(path):
    """Return a model whose cache holds 40 tokens that `input_ids` do not, as after an image."""
    import llama_cpp

    llama = load(path)
    llama.eval(PROMPT[:10])
    llama._batch.set_batch(PROMPT[100:140], 10, False)
    assert llama_cpp.llama_decode(llama.ctx, llama._batch.batch) == 0
    llama.input_ids[10:50] = 7
    llama.n_tokens = 50
    llama.eval(PROMPT[10:13])
    return llama, llama.input_ids[:53].tolist()


def failure_after_own_decode(path):
    inside.fail_once()
    undisturbed = inside.greedy(*with_own_decode(path))
    llama, prompt = with_own_decode(path)
    Path(inside.ARMED).write_text("2")
    after_a_failure = inside.greedy(llama, prompt)
    assert not Path(inside.ARMED).exists()
    return after_a_failure, undisturbed, inside.cold(load(path), prompt)


def step_back_into_own_decode(path):
    llama, _ = with_own_decode(path)
    llama.n_tokens = 30
    llama.eval([5])
    return "it went on"


def long_embeddings(model, adapter):
    import llama_cpp

    def loaded(batch, **options):
        pooling = llama_cpp.LLAMA_POOLING_TYPE_MEAN
        sizes = {"n_batch": batch, "n_ubatch": batch}
        return load(model, embedding=True, pooling_type=pooling, **sizes, **options)

    text = words(40)
    llama = loaded(64, lora_path=adapter)
    return {
        "whole": llama.embed(text),
        "in one batch": loaded(1024, lora_path=adapter).embed(text),
        "without the adapter": loaded(1024).embed(text),
        "tokens when cut": llama.embed(text, truncate=True, return_count=True)[1],
    }


def chat_with_two_images(model, projector, options):
    """Return the replies to two chats. With `drafts`, each round has two rejected draft tokens."""
    import numpy as np
    from llama_cpp.llama_chat_format import Qwen25VLChatHandler

    if options.pop("drafts", False):
        options |= {"draft_model": lambda ids: np.array([9, 9]), "logits_all": True, "n_ctx": 512}
    llama = load(model, chat_handler=Qwen25VLChatHandler(projector, verbose=False), **options)
    texts = []
    for shade in (1, 77):
        messages = [
            with_image({"role": "user", "content": "One"}, shade, 320),
            {"role": "assistant", "content": "Yes"},
            with_image({"role": "user", "content": "Two"}, 5, 96),
        ]
        chunks = llama.create_chat_completion(messages, temperature=0, max_tokens=8, stream=True)
        texts.append("".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks))
    return texts


def tokens_of_a_bare_vocabulary(path):
    return load(path, vocab_only=True).tokenize(b"fig")
