"""For the property test of checkpoints. These run inside the upstream's own Python."""

import importlib

from fixserve_compat.llama_cpp import inside
from fixserve_compat.llama_cpp.serving import load


def sabotage(package, how):
    importlib.import_module(package)
    store = importlib.import_module("fixserve_patches.features.checkpoints.store")
    if how == "wrong checkpoint":  # every stored prompt passes for a prefix of the new one
        store.common_length = lambda first, second: min(len(first), len(second)) // 8
    elif how == "unreadable checkpoint":
        add = store.CheckpointStore.add
        store.CheckpointStore.add = lambda self, conversation, position, saved: add(
            self, conversation, position, store.Saved(saved.state[:1], saved.nbytes)
        )


def llama_replies(path, conversations, options, how=None):
    """For each chat: its tokens after whatever came before, and those of a cold run."""
    sabotage("llama_cpp", how)
    llama, reference = load(path, **options), load(path)
    prompts = [inside.chat_tokens(llama, messages) for messages in conversations]
    return [[inside.greedy(llama, prompt), inside.cold(reference, prompt)] for prompt in prompts]


def llama_tokens_read(path, conversations):
    """What `cached_tokens` leaves, and what `llama_decode` was really given."""
    native = importlib.import_module("llama_cpp.llama_cpp")
    decode, read, counts = native.llama_decode, [], []
    native.llama_decode = lambda ctx, batch: (read.append(batch.n_tokens), decode(ctx, batch))[1]
    llama = load(path)
    for messages in conversations:
        read.clear()
        usage = llama.create_chat_completion(messages, max_tokens=1)["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts.append([usage["prompt_tokens"] - cached, sum(read)])
    return counts


def log_tokens_read():
    """Prepare mlx-lm's server to print the width of each input that its hybrid model gets."""
    model = importlib.import_module("mlx_lm.models.qwen3_next").Model
    forward = model.__call__

    def counted(self, inputs, cache=None):
        print(f"\nread {inputs.shape[1]};", flush=True)
        return forward(self, inputs, cache)

    model.__call__ = counted
