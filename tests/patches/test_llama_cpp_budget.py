"""llama-cpp-python's real server under a memory budget."""

import device_probes
import disk_probes
import pytest
from support import ROOT, run

from fixserve_compat.llama_cpp.serving import serve, tiny_gguf, writing_python
from fixserve_compat.workloads.chats import computed_tokens, history
from fixserve_compat.workloads.requests import ONLY_WORDS, require, words

LATER = [pytest.param(version, marks=pytest.mark.slow) for version in ("0.3.23", "0.3.38")]
every_release = pytest.mark.parametrize("version", ["0.3.16", *LATER])
WORDS = {"logit_bias": ONLY_WORDS["logit_bias"]}


def within(megabytes):
    return {"FIXSERVE_MEMORY_BYTES": f"{megabytes}MB"}


def memory_of(server):
    return server.get("/fixserve/status").events[0]["memory_bytes"]


@every_release
def test_the_model_list_gives_the_context_that_fits_and_steps_stay_at_128(
    testbed, version, tmp_path
):
    """The weights take 34 MB, and the context that is asked for would take 537."""
    steps = tmp_path / "steps"
    options = {"variables": within(100), "prepare": (device_probes.tell_at_each_step, str(steps))}
    with (
        testbed(version, "llama-cpp").patched() as lab,
        serve(lab, "--n_ctx", 8192, kind="wide", **options) as server,
    ):
        (model,) = server.get("/v1/models").events[0]["data"]
        assert model["context_length"] == 768
        usage = require(server.complete(words(750), max_tokens=50, **WORDS)).usage
        refusal = server.complete(words(770), max_tokens=1).error
        memory = memory_of(server)
    assert usage["total_tokens"] == 768
    assert memory["held"] <= memory["budget"]
    assert refusal["code"] == "context_length_exceeded"
    assert "length is 768 tokens" in refusal["message"]
    assert "raise --memory-bytes" in refusal["message"]
    step, room = map(int, steps.read_text().splitlines()[0].split())
    assert step == 128
    assert room == memory["budget"] - memory["held"]


@every_release
def test_a_hybrids_newest_chat_keeps_its_checkpoint_when_nothing_else_fits(testbed, version):
    """The budget has no room for copies of the whole context, not even the system prompt's."""
    chat = history(2, system=1500)
    prepare = (disk_probes.note_kept_system_prompts,)
    with (
        testbed(version, "llama-cpp").patched() as lab,
        serve(lab, kind="hybrid", variables=within(19), prepare=prepare) as server,
    ):
        require(server.chat(chat, max_tokens=2))
        chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        assert computed_tokens(require(server.chat(chat, max_tokens=2))) < 50
        assert not (lab.directory / "kept").exists()


@pytest.mark.slow
@every_release
def test_by_default_a_context_beyond_the_machine_is_served_whole(testbed, version):
    host = (device_probes.small_host, 50 * 2**20)
    with (
        testbed(version, "llama-cpp").patched() as lab,
        serve(lab, "--n_ctx", 1024, kind="wide", prepare=host) as server,
    ):
        assert server.get("/v1/models").events[0]["data"][0]["context_length"] == 1024
        require(server.complete(words(900), max_tokens=1))
        assert memory_of(server)["held"] > memory_of(server)["budget"]


@pytest.mark.slow
@every_release
def test_a_split_gguf_counts_as_the_whole_file_does_with_or_without_mmap(
    testbed, version, tmp_path
):
    whole = tiny_gguf("dense")
    script = "import sys, device_probes; device_probes.split_gguf(*sys.argv[1:])"
    done = run(writing_python(), "-B", "-c", script, whole, tmp_path / "m.gguf", cwd=ROOT / "tests")
    assert done.returncode == 0, done.stderr
    first, *others = sorted(tmp_path.glob("m-*.gguf"))
    held = []
    with testbed(version, "llama-cpp").patched() as lab:
        for model, is_mapped in ((whole, True), (first, True), (first, False)):
            with serve(lab, "--use_mmap", is_mapped, model=str(model)) as server:
                held.append(memory_of(server)["held"])
    assert others
    assert held == pytest.approx([30e6] * 3, rel=0.02)
