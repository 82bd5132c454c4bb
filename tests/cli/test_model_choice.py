"""Which files `fixserve launch` takes for a model, and which context for a machine."""

import pytest
from support import write

from fixserve import FixserveError
from fixserve_cli.connect.agents import AGENTS
from fixserve_cli.launch import choice
from fixserve_cli.launch.models import find_model

GIB = 2**30
# The shape of Qwen3-32B, whose KV cache takes 256 KiB for each token.
DENSE_32B = {
    "general.architecture": "qwen3",
    "qwen3.block_count": 64,
    "qwen3.context_length": 40_960,
    "qwen3.attention.head_count": 64,
    "qwen3.attention.head_count_kv": 8,
    "qwen3.attention.key_length": 128,
    "qwen3.attention.value_length": 128,
}


def folder_with(tmp_path, *names):
    for name in names:
        write(tmp_path / name, "GGUF")
    return str(tmp_path)


@pytest.mark.parametrize(
    ("names", "weights", "projector"),
    [
        (["a-Q8_0.gguf", "README.md"], ["a-Q8_0.gguf"], None),
        (
            ["a-Q8_0.gguf", "a-Q4_K_M.gguf", "a-IQ4_K_M.gguf", "mmproj.gguf"],
            ["a-Q4_K_M.gguf"],
            None,
        ),
        (["a.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], ["a.gguf"], "mmproj-F16.gguf"),
        (
            [f"a-0000{n}-of-00002.gguf" for n in (2, 1)],
            [f"a-0000{n}-of-00002.gguf" for n in (1, 2)],
            None,
        ),
    ],
)
def test_the_files_of_a_gguf(tmp_path, names, weights, projector):
    source = find_model(folder_with(tmp_path, *names))
    assert ([file.name for file in source.weights], source.path.name) == (weights, weights[0])
    assert (source.projector and source.projector.name) == projector


def test_it_does_not_guess_among_several(tmp_path):
    with pytest.raises(FixserveError, match=r"There are: a-Q5_0\.gguf, a-Q8_0\.gguf"):
        find_model(folder_with(tmp_path, "a-Q8_0.gguf", "a-Q5_0.gguf"))


def test_a_config_with_a_bom_tells_a_vision_model(tmp_path):
    (tmp_path / "config.json").write_text('{"vision_config": {"depth": 1}}', encoding="utf-8-sig")
    assert find_model(folder_with(tmp_path, "model.safetensors")).kind == "vision"


@pytest.mark.parametrize(
    ("memory", "agent", "context"),
    [
        (128, "claude", 40_960),  # all that the model was trained for
        (128, "aider", 32_768),  # all that the agent needs
        (36, "pi", 17_408),  # what two thirds of the memory hold
        (36, "claude", 40_960),  # more than that, since it needs no less
        (24, "claude", 8_192),  # all that fits at all
        (16, "pi", None),
    ],
)
def test_the_context_of_a_model_of_20_gb(tmp_path, monkeypatch, memory, agent, context):
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(b"GGUF")
        file.truncate(20 * 10**9)  # a sparse file
    monkeypatch.setattr(choice, "read_keys", lambda _: DENSE_32B)
    monkeypatch.setattr(choice, "machine_memory", lambda: memory * GIB)
    arguments = ("llama-server", find_model(str(tmp_path)), AGENTS[agent], None)
    if context:
        assert choice.fitting_context(*arguments) == context
    else:
        with pytest.raises(FixserveError, match="smaller quantisation"):
            choice.fitting_context(*arguments)
