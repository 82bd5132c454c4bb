"""Cases with state that cannot be trimmed, is saved, or is left behind by a failed decode."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.llama_cpp import inside
from fixserve_compat.llama_cpp.serving import load, serve, tiny_gguf
from fixserve_compat.workloads import chats
from fixserve_compat.workloads.requests import matches_alone, require, same_answer, words

GREEDY: dict[str, Any] = {"max_tokens": 5, "temperature": 0, "repeat_penalty": 1.0}


def _scenes(lab: Lab, kind: str, *flags: object) -> Iterator[Check]:
    conversations = [messages for _, messages in chats.scenes()]
    prompts, texts = lab.call(inside.cold_chats, tiny_gguf(kind), conversations, 5)
    with serve(lab, *flags, kind=kind) as server:
        yield from chats.judge_scenes(
            partial(server.chat, **GREEDY), chats.dense_floors(prompts), texts
        )


def hybrid_chat(lab: Lab) -> Evidence:
    """A chat gets a next turn, is regenerated and edited, and takes turns with a new chat."""
    return _scenes(lab, "hybrid")


def deltanet_chat(lab: Lab) -> Evidence:
    """Chats are continued, edited and switched on Qwen3.5's kind of recurrent state."""
    return _scenes(lab, "deltanet")


def sliding_chat(lab: Lab) -> Evidence:
    """Chats are continued, edited and switched on a model with a sliding window."""
    return _scenes(lab, "sliding")


def edit_after(path: str, how: str) -> list[list[int]]:
    """Prefill a long prompt, and then one that diverges from it far before its end.

    Return the tokens that the second prompt gets, and those of its cold run.
    """
    options: dict[str, Any]
    if how == "a saved state":
        options = {}
    elif how == "drafts":
        lookup = import_module("llama_cpp.llama_speculative").LlamaPromptLookupDecoding
        options = {"draft_model": lookup(max_ngram_size=1, num_pred_tokens=3), "logits_all": True}
    else:
        options = {"swa_full": False, "n_batch": 64, "n_ubatch": 64}
    llama = load(path, **options)
    prompt = list(range(1000, 1400))
    first = inside.greedy(llama, prompt, 12)
    if how == "a saved state":
        state = llama.save_state()
        llama = load(path, **options)
        llama.load_state(state)
    # Having its own words in the prompt makes the lookup propose drafts.
    changed = [*first, *prompt[:150]] if how == "drafts" else [*prompt[:150], 7, 8]
    expected = inside.cold(load(path), changed, 12)

    def draft_one_right_and_two_wrong(ids: Any) -> Any:
        still_to_come = expected[len(ids) - len(changed) :]
        return import_module("numpy").array([*still_to_come[:1], 9, 9])

    if how == "drafts":
        llama.draft_model = draft_one_right_and_two_wrong
    return [inside.greedy(llama, changed, 12), expected]


def _edit_after(lab: Lab, kind: str, how: str) -> Iterator[Check]:
    outcome = lab.attempt(edit_after, tiny_gguf(kind), how)
    yield matches_alone(f"with {how}, the {kind} model says what a cold run says", outcome)


def edit_behind_the_window(lab: Lab) -> Evidence:
    """A program edits a prompt further back than the window's cache reaches."""
    yield from _edit_after(lab, "sliding", "a small window cache")
    yield from _edit_after(lab, "sliding", "a saved state")


def rejected_drafts(lab: Lab) -> Evidence:
    """Draft tokens are rejected, on a state that cannot be trimmed."""
    return _edit_after(lab, "hybrid", "drafts")


def out_of_memory_in_a_long_prompt(lab: Lab) -> Evidence:
    """Any batch of over 64 tokens reports that memory ran out."""
    with serve(lab, kind="hybrid") as server:
        reference = require(server.complete(words(300), **GREEDY))
    with serve(lab, kind="hybrid", prepare=(inside.inject, "large batches")) as server:
        (lab.directory / inside.ARMED).touch()
        reply = server.complete(words(300), **GREEDY)
        yield same_answer("it gets there in smaller batches", reply, reference)


def decode_fails_in_a_stream(lab: Lab) -> Evidence:
    """Every decode from position 22 on fails, for a while."""
    with serve(lab, kind="hybrid") as server:
        reference = require(server.complete(words(20), **GREEDY))
    with serve(lab, kind="hybrid", prepare=(inside.inject, "22")) as server:
        (lab.directory / inside.ARMED).touch()
        reply = server.complete(words(20), stream=True, **GREEDY | {"max_tokens": 30})
        has_cause = reply.has_openai_error and "computation failed" in reply.error["message"]
        yield Check("the stream ends with the cause", has_cause and bool(reply.text), str(reply))
        (lab.directory / inside.ARMED).unlink()
        reply = server.complete(words(20), **GREEDY)
        yield same_answer("the next request works", reply, reference)


def completion_from_an_embedding_server(lab: Lab) -> Evidence:
    """In embedding mode some models give no logits."""
    with serve(lab, "--embedding", "true", kind="hybrid") as server:
        reply = server.complete("Hi", **GREEDY)
        yield Check("it is served or refused", reply.ok or reply.has_openai_error, str(reply))
        yield Check.equal("the server lives", server.get("/v1/models").status, 200)


def cached_tokens(lab: Lab) -> Evidence:
    """A prompt is followed by a longer one, and then by a streamed chat."""
    with serve(lab) as server:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        replies = [
            server.complete(words(30), **GREEDY),
            server.complete(words(35), **GREEDY),
            server.chat([{"role": "user", "content": "Hi"}], **GREEDY, **options),
        ]
    counts = [require(reply).cached_tokens for reply in replies]
    yield Check.equal("cached_tokens is reported", counts, [0, 30, 0])
    yield Check.equal("a stream ends with its usage", replies[2].usage.get("completion_tokens"), 5)


def byte_before_the_batch(path: str) -> list[int]:
    """Return the byte just before the batch's output flags, after and before an empty embedding."""
    llama = load(path, embedding=True)
    outputs = llama._batch.batch.logits
    before = outputs[-1]
    with suppress(RuntimeError):
        llama.embed("")
    after = outputs[-1]
    outputs[-1] = before
    return [after, before]


def embedding_of_nothing(lab: Lab) -> Evidence:
    """An empty text is embedded. Its stray write aborts the process later, now and then."""
    outcome = lab.call(byte_before_the_batch, tiny_gguf("dense"))
    yield Check.equal("the memory before the batch is untouched", *outcome)


CASES = [
    Case("llama-cpp.graceful-decode", embedding_of_nothing),
    Case("llama-cpp.checkpoint-rescue", hybrid_chat),
    Case("llama-cpp.checkpoint-rescue", deltanet_chat, versions=">0.3.16"),
    Case("llama-cpp.checkpoint-rescue", sliding_chat),
    Case("llama-cpp.graceful-decode", edit_behind_the_window),
    Case("llama-cpp.graceful-decode", rejected_drafts),
    Case("llama-cpp.graceful-decode", completion_from_an_embedding_server),
    Case("llama-cpp.graceful-decode", out_of_memory_in_a_long_prompt, injected=True),
    Case("llama-cpp.graceful-decode", decode_fails_in_a_stream, injected=True),
    Case("llama-cpp.cached-tokens", cached_tokens),
]
