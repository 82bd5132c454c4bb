"""The servers' settings are read as they read them."""

import re

import pytest
from support import write
from tiers import COMPILED_SERVERS, full, tiered

from fixserve_compat.bench.stalling import ENDLESS, begin
from fixserve_compat.llama_cpp.architectures import small_gguf
from fixserve_compat.llama_server.serving import GREEDY_WORDS, serve
from fixserve_compat.soak.subjects import SUBJECTS
from fixserve_compat.workloads.requests import APPLE, words
from fixserve_patches.llama_server.adapter import setup
from fixserve_patches.llama_server.adapter.flags import Flags, read_config
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.mlx_lm.backend import MlxLm
from fixserve_patches.mlx_vlm.backend import MlxVlm
from fixserve_patches.shared.gguf.model_state import ModelState


@pytest.mark.parametrize("name", tiered(SUBJECTS, full=COMPILED_SERVERS))
def test_the_penalty_window_reaches_a_far_word(labs, name):
    lab = labs(name)
    body = {"model": SUBJECTS[name].model(lab), "max_tokens": 1, "temperature": 0}
    body |= {"logit_bias": {str(APPLE): 12}, "presence_penalty": 2, "repeat_penalty": 20}
    chat = [{"role": "user", "content": "An apple" + " fig" * 100}]
    with SUBJECTS[name].start(lab, variables={"FIXSERVE_PENALTY_WINDOW": "200"}) as server:
        assert "apple" in server.chat(chat, repeat_last_n=64, **body).text
        reply = server.chat(chat, **body)
        if name == "llama-cpp":  # its penalties see only the reply
            body |= {"max_tokens": 90, "logit_bias": {str(APPLE): 12, "2": -100}}
            assert server.chat(chat, repeat_last_n=64, **body).text.count("apple") == 2
            assert server.chat(chat, **body).text.count("apple") == 1
        else:
            assert (reply.ok, "apple" in reply.text) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "port"),
    [
        (["--fim-qwen-7b-default"], 8012),
        (["--port", "1", "--gpt_oss_20b_default"], 8013),
        (["--gpt-oss-20b-default", "--port", "1"], 1),
    ],
)
def test_a_preset_sets_the_port_where_it_stands(arguments, port):
    assert LlamaServer(["server"], arguments, {"LLAMA_ARG_PORT": "2"}).address().port == port


def test_a_presets_slots_are_separate_and_kinds_of_draft_add_up():
    props = {"default_generation_settings": {"n_ctx": 4096}, "total_slots": 2}
    for preset in ("--gpt-oss-20b-default", "--next-months-default"):
        assert setup.read_setup(Flags([preset], {}), props).pool == 0
    assert setup.read_setup(Flags([], {}), props | {"total_slots": 4}).pool == 4096
    kinds = ["--spec-type", "ngram-mod", "--spec-type", "draft-simple"]
    assert setup.read_setup(Flags(kinds, {}), props).draft == 64


@pytest.mark.parametrize(("version", "reads_it"), [("9222", False), full("1!1.0.0", True)])
def test_config_ini_counts_on_the_builds_that_read_it(labs, version, reads_it):
    lab = labs("llama-server", version)
    config = "api-prefix = /a ; a comment\r\nport = 1\n[*]\napi-prefix=/b\n[other]\nport = 2\n"
    path = write(lab.directory / "config/llama.cpp/config.ini", config)
    home = {"XDG_CONFIG_HOME": str(path.parents[1])}
    prefix = "/a" if reads_it else ""
    with serve(lab, variables=home, ready=f"{prefix}/health") as server:
        assert (
            server.post(
                f"{prefix}/completion", {"prompt": "a", "mirostat": 9, "n_predict": 1}
            ).status
            == 200
        )
        assert server.get(f"{prefix}/fixserve/status").status == 200
    assert Flags([], {}, read_config([path])).value("--port PORT") == "1"


@pytest.mark.full
def test_config_ini_sets_the_address_and_tls(testbed, tmp_path):
    settings = "host = ::\nLLAMA_ARG_PORT = 7\nssl-key-file = k\nssl-cert-file = c\nno-kvu = true\n"
    write(tmp_path / "config/llama.cpp/config.ini", settings)
    binary = testbed(server="llama-server").environment.binary
    backend = LlamaServer([binary], [], {"XDG_CONFIG_HOME": str(tmp_path / "config")})
    address = backend.address()
    assert (address.hosts, address.port, address.tls) == (["::"], 7, ("c", "k"))
    assert backend.flags.switch("-kvu", "-no-kvu") is False
    command, _ = backend.private_command(5, tmp_path)
    assert command[1:5] == ["--ssl-key-file", "", "--ssl-cert-file", ""]


def test_models_whose_header_has_no_telling_key_are_known_by_name():
    def kinds(model):
        return model.is_recurrent, model.window > 0

    assert kinds(setup.model_state(small_gguf("chunked"), Flags([], {}))) == (False, True)
    assert kinds(setup.model_state(small_gguf("dense"), Flags([], {}))) == (False, False)
    assert kinds(ModelState({"general.architecture": "minimax-01"})) == (True, False)


@pytest.mark.full
def test_a_named_conversation_goes_on_and_keeps_its_claim(labs):
    with serve(labs("llama-server"), context=1024) as server:
        body = ENDLESS | {"stream": True, "n_predict": 900}
        with begin(server, body, headers="X-Conversation-Id: chat\r\n") as first:
            first.recv(1)
        # It does not fit beside the first, which would have to end for it.
        assert server.complete(words(900), max_tokens=1, **GREEDY_WORDS).ok
        resumed = server.get("/v1/stream?conv_id=chat")
        assert (resumed.error, resumed.events[-1]["tokens_predicted"]) == (None, 900)
        assert not re.search(r"exceeded|fixserve: llama-server\.", server.process.log())
        assert server.get("/fixserve/status").events[0]["prompt_tokens"]["computed"] == 901


@pytest.mark.parametrize("backend", [MlxLm, MlxVlm])
def test_a_rank_of_mpi_gets_no_gateway(backend):
    for size, wants_one in (("2", False), ("1", True)):
        assert backend([], [], {"OMPI_COMM_WORLD_SIZE": size}).wants_gateway() == wants_one
