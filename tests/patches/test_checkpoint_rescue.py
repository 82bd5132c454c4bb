import re
from concurrent.futures import ThreadPoolExecutor

import edit_probes
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LLAMA_CPP_RELEASES, MLX_LM_RELEASES
from tiers import slow

from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.mlx_lm.cases.checkpoints import SETTINGS, cold_runs
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_lm.serving import PATHS, serve
from fixserve_compat.workloads import chats
from fixserve_compat.workloads.requests import words

pytestmark = pytest.mark.full

KINDS = ["hybrid", "sliding"]
SCENES = [messages for _, messages in chats.scenes()]
# The same shape and length, with other questions.
LOOKALIKES = [chats.history(4, topic=" ".join([word] * 30)) for word in ("red", "blue")]
EDITS = st.tuples(
    st.sampled_from(["append", "append", "replace", "extend", "truncate", "again"]),
    st.integers(0, 20),  # which earlier request to start from, counting back
    st.integers(0, 20),  # which message
    st.sampled_from([1, 9, 40, 70]),
)


@st.composite
def edited_chats(draw):
    made = [chats.history(draw(st.integers(1, 4)))]
    for seed, (action, back, index, size) in enumerate(
        draw(st.lists(EDITS, min_size=4, max_size=7))
    ):
        messages = list(made[-1 - back % len(made)])
        index, text = index % len(messages), words(size, seed)
        if action == "append":
            messages += [{"role": role, "content": text} for role in ("assistant", "user")]
        elif action == "truncate":
            messages = messages[: index + 1]
        elif action != "again":
            kept = messages[index]["content"] + " " if action == "extend" else ""
            messages[index] = messages[index] | {"content": kept + text}
        made.append(messages)
    return made


def mlx_replies(lab, kind, conversations, path, *, at_once=False, **options):
    _, cold = lab.call(cold_runs, tiny_model(lab, kind), conversations)
    with (
        serve(lab, kind=kind, **options) as server,
        ThreadPoolExecutor(3 if at_once else 1) as pool,
    ):
        replies = pool.map(lambda m: server.chat(m, **SETTINGS, **PATHS[path]), conversations)
        pairs = [(reply.text, text) for reply, text in zip(replies, cold, strict=True)]
    assert "while generating" not in lab.log()
    assert "without its tokens" not in lab.log()
    return pairs


def assert_all_equal_cold_runs(pairs):
    for restored, cold in pairs:
        assert restored == cold


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("version", [slow(MLX_LM_RELEASES[0]), MLX_LM_RELEASES[-1]])
@settings(max_examples=5)
@given(
    conversations=edited_chats(),
    path=st.sampled_from(list(PATHS)),
    at_once=st.booleans(),
    budget=st.sampled_from(["1GB", "700kB"]),
)
def test_mlx_lm_after_random_edits(testbed, version, kind, conversations, path, at_once, budget):
    options = {"at_once": at_once, "variables": {"FIXSERVE_CHECKPOINT_BYTES": budget}}
    with testbed(version).patched() as lab:
        assert_all_equal_cold_runs(mlx_replies(lab, kind, conversations, path, **options))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("version", LLAMA_CPP_RELEASES)
@settings(max_examples=12)
@given(conversations=edited_chats(), small=st.booleans())
def test_llama_cpp_after_random_edits(testbed, version, kind, conversations, small):
    options = {"swa_full": False, "n_batch": 64, "n_ubatch": 64} if small else {}
    with testbed(version, "llama-cpp").patched() as lab:
        pairs = lab.call(edit_probes.llama_replies, tiny_gguf(kind), conversations, options)
        assert "starting over" not in lab.log()
    assert_all_equal_cold_runs(pairs)


def sabotaged(testbed, server, kind, how):
    with testbed(None, server).patched() as lab:
        if server == "llama-cpp":
            small = {"swa_full": False, "n_batch": 64, "n_ubatch": 64}
            chat = [*LOOKALIKES, chats.edited(LOOKALIKES[1], "user", 2)]
            return lab.call(edit_probes.llama_replies, tiny_gguf(kind), chat, small, how)
        prepare = (edit_probes.sabotage, "mlx_lm", how)
        return mlx_replies(lab, kind, LOOKALIKES, "single", prepare=prepare)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("server", ["mlx-lm", "llama-cpp"])
def test_that_property_fails_when_a_wrong_checkpoint_is_restored(testbed, server, kind):
    pairs = sabotaged(testbed, server, kind, "wrong checkpoint")
    assert_all_equal_cold_runs(pairs[:1])
    with pytest.raises(AssertionError):
        assert_all_equal_cold_runs(pairs)


@pytest.mark.parametrize("server", ["mlx-lm", "llama-cpp"])
def test_a_restore_that_fails_starts_over(testbed, server):
    assert_all_equal_cold_runs(sabotaged(testbed, server, "hybrid", "unreadable checkpoint"))


@pytest.mark.parametrize("path", PATHS)
def test_mlx_lms_cached_tokens_are_what_the_model_did_not_read(testbed, path):
    prepare = (edit_probes.log_tokens_read,)
    with testbed().patched() as lab, serve(lab, kind="hybrid", prepare=prepare) as server:
        server.complete("Warm up", max_tokens=1)
        for messages in SCENES:
            seen = len(lab.log())
            reply = server.chat(messages, max_tokens=1, **PATHS[path])
            read = sum(map(int, re.findall(r"read (\d+);", lab.log()[seen:])))
            assert chats.computed_tokens(reply) == read - 1  # it also reads the token that it made


@pytest.mark.parametrize("version", LLAMA_CPP_RELEASES)
def test_llama_cpps_cached_tokens_are_what_the_model_did_not_read(testbed, version):
    with testbed(version, "llama-cpp").patched() as lab:
        counts = lab.call(edit_probes.llama_tokens_read, tiny_gguf("hybrid"), SCENES)
    assert [reported for reported, _ in counts] == [read for _, read in counts]


def test_a_dense_model_takes_no_checkpoints(testbed):
    with testbed().patched() as lab, serve(lab) as server:
        assert server.chat(SCENES[0], max_tokens=1).ok
        assert server.get("/fixserve/status").events[0]["checkpoint_bytes"] == {}
