"""Functions that run in the upstream's own Python, for the tests of checkpoints."""

import importlib

from fixserve_compat.llama_cpp import inside
from fixserve_compat.llama_cpp.serving import load


def sabotage(package, how):
    importlib.import_module(package)
    store = importlib.import_module("fixserve_patches.shared.checkpoints.store")
    if how == "wrong checkpoint":  # every stored prompt passes for a prefix of the new one
        store.common_length = lambda first, second: min(len(first), len(second)) // 8
    elif how == "unreadable checkpoint":
        add = store.CheckpointStore.add
        store.CheckpointStore.add = lambda self, conversation, position, saved: add(
            self, conversation, position, store.Saved(saved.state[:1], saved.nbytes)
        )


def llama_replies(path, conversations, options, how=None):
    """Return, for each chat, its tokens after the chats before it, and those of a cold run."""
    sabotage("llama_cpp", how)
    llama = load(path, **options)
    reference = load(path)
    prompts = [inside.chat_tokens(llama, messages) for messages in conversations]
    return [[inside.greedy(llama, prompt), inside.cold(reference, prompt)] for prompt in prompts]


def llama_tokens_read(path, conversations):
    """Return, for each chat, what `cached_tokens` leaves and what `llama_decode` was given."""
    native = importlib.import_module("llama_cpp.llama_cpp")
    decode = native.llama_decode
    read = []
    counts = []

    def counted(context, batch):
        read.append(batch.n_tokens)
        return decode(context, batch)

    native.llama_decode = counted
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


def llama_passes(path, conversations):
    """Return, for each chat, the width of each batch that `llama_decode` was given."""
    native = importlib.import_module("llama_cpp.llama_cpp")
    decode = native.llama_decode
    passes = [[]]

    def counted(context, batch):
        passes[-1].append(batch.n_tokens)
        return decode(context, batch)

    native.llama_decode = counted
    llama = load(path)
    for messages in conversations:
        passes.append([])
        llama.create_chat_completion(messages, max_tokens=1)
    return passes[1:]


def llama_checkpoint_sizes(path, options, messages):
    """Return the expected and the real size of the last checkpoint, and how many were taken."""
    importlib.import_module("llama_cpp")
    store = importlib.import_module("fixserve_patches.shared.checkpoints.store")
    sizes = importlib.import_module("fixserve_patches.llama_cpp.adapter.checkpoint_size")
    add = store.CheckpointStore.add
    taken = []

    def noted(self, conversation, position, saved):
        taken.append((position, saved.nbytes))
        add(self, conversation, position, saved)

    store.CheckpointStore.add = noted
    llama = load(path, **options)
    llama.create_chat_completion(messages, max_tokens=1)
    position, nbytes = taken[-1]
    return [sizes.checkpoint_bytes(llama, position), nbytes, len(taken)]


def log_checkpoints():
    """Prepare mlx-lm's server to print the size of each checkpoint that it takes."""
    importlib.import_module("mlx_lm")
    store = importlib.import_module("fixserve_patches.shared.checkpoints.store")
    add = store.CheckpointStore.add

    def noted(self, conversation, position, saved):
        print(f"\ntook {saved.nbytes};", flush=True)
        add(self, conversation, position, saved)

    store.CheckpointStore.add = noted
