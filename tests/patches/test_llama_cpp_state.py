"""What llama-cpp-python's context holds, beyond the tokens in `input_ids`."""

import disk_probes
import pytest
import state_probes
from support import LLAMA_CPP_RELEASES
from tiers import full, releases

from fixserve_compat.llama_cpp.architectures import small_gguf
from fixserve_compat.llama_cpp.serving import tiny_gguf

every_release = pytest.mark.parametrize("version", releases(LLAMA_CPP_RELEASES))


# In 0.3.16, the hybrid model takes no control vector.
@pytest.mark.parametrize(
    ("version", "kind"),
    [("0.3.16", "dense"), ("0.3.16", "sliding"), full("0.3.38", "dense"), full("0.3.38", "hybrid")],
)
def test_no_cache_or_checkpoint_outlives_a_control_vector(testbed, version, kind):
    with testbed(version, "llama-cpp").patched() as lab:
        answers, expected = lab.call(state_probes.answers_under_control_vectors, tiny_gguf(kind))
    assert expected[0] != expected[2]
    assert answers == expected


@every_release
def test_a_saved_state_is_read_again_under_another_adapter(testbed, version):
    files = small_gguf("dense"), small_gguf("adapter-0")
    with testbed(version, "llama-cpp").patched() as lab:
        answer, expected, without = lab.call(state_probes.state_under_another_adapter, *files)
    assert answer == expected != without


@every_release
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_an_injected_failure_keeps_what_a_program_has_decoded_itself(testbed, version, kind):
    with testbed(version, "llama-cpp").patched() as lab:
        outcome = lab.call(state_probes.failure_after_own_decode, tiny_gguf(kind))
    after_a_failure, undisturbed, from_input_ids = outcome
    assert after_a_failure == undisturbed != from_input_ids


@every_release
def test_a_recurrent_state_that_cannot_be_computed_again_gives_an_error(testbed, version):
    with testbed(version, "llama-cpp").patched() as lab:
        error = lab.attempt(state_probes.step_back_into_own_decode, tiny_gguf("hybrid"))
    assert "Send the whole request again" in error


@every_release
def test_a_long_text_is_embedded_with_its_adapter_and_cut_only_on_request(testbed, version):
    files = small_gguf("dense"), small_gguf("adapter-0")
    with testbed(version, "llama-cpp").patched() as lab:
        found = lab.call(state_probes.long_embeddings, *files)
    assert found["whole"] == pytest.approx(found["in one batch"], abs=1e-4)
    assert found["whole"] != pytest.approx(found["without the adapter"], abs=1e-4)
    assert found["tokens when cut"] == 64


@every_release
def test_a_text_too_long_for_the_memory_budget_is_refused(testbed, version):
    files = small_gguf("dense"), small_gguf("adapter-0")
    with testbed(version, "llama-cpp").patched() as lab:
        small = {"FIXSERVE_MEMORY_BYTES": "1000000"}
        error = lab.attempt(state_probes.long_embeddings, *files, variables=small)
    assert "raise --memory-bytes" in error


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "options"),
    [("deltanet", {}), ("deltanet", {"drafts": True}), ("sliding", {"swa_full": False})],
)
def test_a_programs_stream_sees_the_first_of_two_images(testbed, kind, options):
    chat = state_probes.chat_with_two_images, tiny_gguf(kind), tiny_gguf("mmproj")
    with testbed("0.3.38", "llama-cpp").patched() as lab:
        expected = lab.unpatched_call(*chat, options | {"drafts": False})
        assert expected[0] != expected[1]
        assert lab.call(*chat, options) == expected


@every_release
def test_a_model_still_loads_with_only_its_vocabulary(testbed, version):
    probe = state_probes.tokens_of_a_bare_vocabulary, tiny_gguf("dense")
    with testbed(version, "llama-cpp").patched() as lab:
        assert lab.call(*probe) == lab.unpatched_call(*probe)


@every_release
@pytest.mark.parametrize("kind", ["dense", "sliding", "hybrid", "deltanet"])
def test_rows_that_are_copied_in_pieces_are_those_of_a_whole_copy(testbed, version, kind):
    """Values are transposed unless flash attention is on."""
    if (version, kind) == ("0.3.16", "deltanet"):
        pytest.skip("That release cannot load Qwen3.5.")
    options = {"flash_attn": True, "type_k": 1, "type_v": 1} if kind == "deltanet" else {}
    with testbed(version, "llama-cpp").patched() as lab:
        outcome = lab.call(disk_probes.rows_in_pieces_and_whole, tiny_gguf(kind), options)
    # That release cannot save a hybrid's rows without its recurrent state.
    assert outcome == (None if (version, kind) == ("0.3.16", "hybrid") else [True, True])
