"""Checkpoints are counted in bytes. What llama-server holds is read from its own log."""

import re
import shutil
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import edit_probes
import pytest
from tiers import full, releases, slow, tiered

from fixserve_compat.llama_cpp import memory_kinds
from fixserve_compat.llama_cpp.serving import tiny_gguf, written
from fixserve_compat.llama_server.serving import (
    GREEDY_WORDS,
    USUAL_FLAGS,
    draft_flags,
    route,
    serve,
)
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.workloads import chats
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import require
from fixserve_patches.llama_server.adapter.checkpoint_size import checkpoint_bytes
from fixserve_patches.llama_server.adapter.flags import Flags
from fixserve_patches.llama_server.adapter.prompts import ONLY_READ
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.llama_server.fixes.checkpoint_rescue import budget
from fixserve_patches.shared.gguf.key_table import read_keys

BUILDS = ["9222", "1!1.0.0"]
MIB = 2**20
BRIEF = {"max_tokens": 2, **GREEDY_WORDS}
CHAT = chats.history(13, size=25)
CREATED = re.compile(r"id +(\d+) .*created context checkpoint (\d+) of .*size = ([\d.]+) MiB")

GEMMA_31B = {
    "block_count": 60,
    "context_length": 262144,
    "embedding_length": 5376,
    "attention.head_count": 32,
    "attention.head_count_kv": [16, 16, 16, 16, 16, 4] * 10,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "attention.sliding_window": 1024,
    "attention.sliding_window_pattern": [1, 1, 1, 1, 1, 0] * 10,
}
QWEN_27B = {
    "block_count": 64,
    "context_length": 262144,
    "embedding_length": 5120,
    "attention.head_count": 24,
    "attention.head_count_kv": 4,
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.inner_size": 6144,
}


def write_keys(path, architecture, keys):
    """A GGUF with no tensors, whose sizes come after its vocabulary."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    entries = [
        text("general.architecture") + struct.pack("<I", 8) + text(architecture),
        text("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 2) + text("x.ssm.y") + text("b"),
    ]
    for key, value in keys.items():
        if isinstance(value, list):
            packed = struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)
        else:
            packed = struct.pack("<II", 4, value)
        entries.append(text(f"{architecture}.{key}") + packed)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(entries)) + b"".join(entries))
    return str(path)


def size_of(path, version, *flags):
    return checkpoint_bytes(path, Flags([*map(str, flags)], {}), {}, version)


def test_real_models_have_the_sizes_that_users_report(tmp_path):
    gemma = write_keys(tmp_path / "gemma.gguf", "gemma4", GEMMA_31B)
    qwen = write_keys(tmp_path / "qwen.gguf", "qwen35", QWEN_27B)
    assert round(size_of(gemma, "1!1.0.0") / MIB) == 800
    assert round(size_of(qwen, "1!1.0.0") / MIB) == round(size_of(qwen, "9222") / MIB) == 150
    assert size_of(gemma, "9222", "--swa-full") == 0


def test_a_file_that_is_cut_short_or_no_gguf_has_no_keys(tmp_path):
    whole = Path(write_keys(path := tmp_path / "qwen.gguf", "qwen35", QWEN_27B)).read_bytes()
    assert read_keys(str(path))["qwen35.ssm.inner_size"] == 6144
    endless = whole[:24] + b"\xff" * 8 + whole[32:]
    for damaged in (endless, b"GGML" + whole[4:], *(whole[:n] for n in range(0, len(whole), 7))):
        path.write_bytes(damaged)
        assert read_keys(str(path)) == {}
    assert read_keys(str(tmp_path)) == read_keys(str(tmp_path / "none")) == {}


@pytest.fixture
def started_with(monkeypatch, tmp_path):
    """Gives the count and the RAM cache that a server would get on a machine with 32 GB."""
    monkeypatch.setattr(budget, "default_budget", lambda: 4096 * MIB)

    def start(*arguments, configured=None, version="1!1.0.0"):
        backend = LlamaServer(["llama-server"], [*map(str, arguments)], {"HOME": str(tmp_path)})
        backend.version = version
        budget.Budget(backend, configured and configured * MIB).bound_at_start()
        flags = Flags(backend.arguments, backend.variables)
        count = flags.number("--ctx-checkpoints CTX_CHECKPOINTS", 32)
        return count, flags.number("--cache-ram", 8192)

    return start


def test_the_budget_becomes_flags(started_with, tmp_path):
    gemma = ("-m", write_keys(tmp_path / "gemma.gguf", "gemma4", GEMMA_31B))
    qwen = ("-m", write_keys(tmp_path / "qwen.gguf", "qwen35", QWEN_27B))
    assert started_with(*qwen) == (27, 8192)
    assert started_with(*qwen, "--cache-ram", 0, configured=4096) == (6, 0)
    assert started_with(*qwen, "-np", 1) == (27, 8192)
    assert started_with(*gemma, "-np", 1) == (5, 8192)
    assert started_with(*gemma) == (5, 8192)
    # The default never takes what the bare server makes for one prompt.
    assert started_with(*gemma, version="9222") == (2, 8192)
    assert started_with(*gemma, "--ctx-checkpoints", 20) == (20, 8192)
    assert started_with(*qwen, "-np", 1, "--ctx-checkpoints", 20, configured=3000) == (10, 1503)
    assert started_with(*qwen, "-np", 1, "--ctx-checkpoints", 3, configured=3000) == (3, 2551)
    assert started_with(*qwen, "-np", 1, "--cache-ram", 9000, configured=3000) == (20, 9000)
    assert started_with(*gemma, configured=3000)[0] == 0
    dense = write_keys(tmp_path / "dense.gguf", "llama", {"block_count": 32})
    assert started_with("-m", dense, configured=1) == (32, 8192)


def test_downloads_and_a_routers_models_are_found(started_with, tmp_path):
    hub = tmp_path / ".cache/huggingface/hub"
    write_keys(hub / "models--org--qwen/snapshots/1/Q4/qwen.gguf", "qwen35", QWEN_27B)
    assert started_with("-hf", "org/qwen:Q4", "-np", 1) == (27, 8192)
    assert started_with("-hf", "org/other", "-np", 1) == (32, 8192)
    gemma = write_keys(tmp_path / "gemma.gguf", "gemma4", GEMMA_31B)
    (presets := tmp_path / "presets.ini").write_text(f"[*]\nnp = 1\n[big]\nmodel = {gemma}\n")
    router = ("--models-preset", presets)
    assert started_with(*router) == (13, 8192)
    assert started_with(*router, "--cache-ram", 0, configured=8100) == (5, 0)
    assert started_with(*router, "--cache-ram", 0, "--models-max", 1, configured=8100) == (10, 0)


def most_held(log):
    """By the server's own log: the most bytes that each slot has held, summed."""
    slots = {}
    for slot, count, size in CREATED.findall(log):
        slots[slot] = max(slots.get(slot, 0), int(count) * float(size) * MIB)
    return sum(slots.values())


def small_gguf(kind):
    return str(written("memory-kinds", memory_kinds) / f"{kind}.gguf")


MTP = ("--spec-type", "draft-mtp")
QUANTISED = ("-ctk", "q8_0", "-ctv", "q4_0", "-fa", "on")
SETUPS = {
    "deltanet": ("deltanet", ()),
    "sliding": ("sliding", ("-ub", 128)),
    "hybrid": ("hybrid", ()),
    "sliding-quantised": ("sliding", ("-np", 1, *QUANTISED)),
    "dense-draft": ("hybrid", "dense"),
    "sliding-draft": ("hybrid", "sliding"),
    "mtp": ("mtp", ("-np", 1, *MTP)),
    "mamba": ("recurrent", ()),
    "chunked": ("chunked", ("-np", 1)),
}


@pytest.mark.full
@pytest.mark.parametrize(
    "setup",
    tiered(SETUPS, slow=["hybrid", "sliding-quantised", "sliding-draft", "mamba", "chunked"]),
)
@pytest.mark.parametrize("version", BUILDS)
def test_a_checkpoint_has_the_size_that_llama_server_logs(testbed, version, setup):
    kind, flags = SETUPS[setup]
    path = small_gguf(kind) if kind in ("recurrent", "chunked") else tiny_gguf(kind)
    with testbed(version, "llama-server").unpatched() as lab:
        flags = draft_flags(lab, flags, 3) if isinstance(flags, str) else flags
        flags = ("-c", 1024, *USUAL_FLAGS, *flags)
        with lab.serve("-m", path, "-v", *flags) as server:
            for prompt in ([50] * 1000, [60]):
                assert server.post("/completion", ONLY_READ | {"prompt": prompt}).status == 200
        logged = max(float(size) for _, _, size in CREATED.findall(lab.log())) * MIB
    rounding = 0.0005 * MIB
    assert logged - rounding <= size_of(path, version, *flags) <= 1.06 * logged + rounding


@pytest.mark.parametrize("version", releases(BUILDS))
def test_llama_server_stays_within_its_bytes(testbed, version):
    """A cold chat goes on live in one slot, and then others come to the second."""
    flags = ("-v", "-np", 2, "-ub", 64)
    size = size_of(tiny_gguf("sliding"), version, *USUAL_FLAGS, *flags)
    limit = 20 * size
    variables = {"FIXSERVE_CHECKPOINT_BYTES": str(limit)}
    with (
        testbed(version, "llama-server").patched() as lab,
        serve(lab, *flags, kind="sliding", context=8192, variables=variables) as server,
    ):
        reply = require(server.chat(CHAT, **BRIEF))
        for turns in range(14, 19):
            before, reply = reply, require(server.chat(chats.history(turns, size=25), **BRIEF))
            assert reply.cached_tokens >= before.usage["prompt_tokens"] - chats.ALLOWANCE
        status = server.get("/fixserve/status").events[0]["checkpoint_bytes"]
        for system in (7, 19, 33):
            require(server.chat(chats.history(3, system=system, size=25), **BRIEF))
        log = lab.log()
    in_ram = [
        sum(map(int, re.findall(r"tokens, checkpoints: +(\d+)", listing)))
        for listing in log.split("cache state:")
    ]
    assert limit / 4 < most_held(log) <= limit / 2
    assert 0 < max(in_ram) * size <= limit / 2
    assert status == {"held": 5 * size, "budget": limit}


@pytest.mark.parametrize("version", [slow("9222"), full("1!1.0.0")])
def test_a_routers_models_share_the_bytes(testbed, version):
    kinds, limit = ("deltanet", "mtp"), 200_000
    variables = {"FIXSERVE_CHECKPOINT_BYTES": str(limit)}
    with (
        testbed(version, "llama-server").patched() as lab,
        route(lab, "-v", "-np", 1, kinds=kinds, images=False, variables=variables) as server,
    ):
        for kind in kinds:
            seen = len(lab.log())
            for turns in (8, 9, 10):
                require(server.chat(chats.history(turns, size=25), model=kind, **BRIEF))
            assert 0 < most_held(lab.log()[seen:]) <= limit / 2


@pytest.mark.slow
@pytest.mark.parametrize("version", BUILDS)
def test_a_model_that_is_downloaded_at_the_start_is_bounded_too(testbed, version, tmp_path):
    shutil.copy(tiny_gguf("deltanet"), tmp_path / "model.gguf")
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    variables = {"FIXSERVE_CHECKPOINT_BYTES": "100000", "LLAMA_CACHE": str(tmp_path / "cache")}
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), files) as host,
        testbed(version, "llama-server").patched() as lab,
    ):
        threading.Thread(target=host.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{host.server_port}/model.gguf"
        flags = ("-mu", url, "-v", "-np", 1, "-c", 4096, *USUAL_FLAGS)
        try:
            with lab.serve(*flags, variables=variables) as server:
                for turns in (13, 14, 15, 16):
                    require(server.chat(chats.history(turns, size=25), **BRIEF))
                assert restarts(server) == 1
        finally:
            host.shutdown()
        assert 0 < most_held(lab.log()) <= 100_000


@pytest.mark.parametrize("version", [slow("0.3.16"), full("0.3.38")])
def test_llama_cpp_knows_the_size_before_its_first_prompt(testbed, version):
    setups = [("hybrid", {}), ("sliding", {}), ("sliding", {"swa_full": False, "n_ubatch": 192})]
    with testbed(version, "llama-cpp").patched() as lab:
        sizes = partial(lab.call, edit_probes.llama_checkpoint_sizes)
        for kind, options in setups:
            expected, real, taken = sizes(tiny_gguf(kind), options, CHAT)
            assert real <= expected <= 1.05 * real + 200
        assert taken > 3
        variables = {"FIXSERVE_CHECKPOINT_BYTES": str(6 * expected)}
        assert sizes(tiny_gguf(kind), options, CHAT, variables=variables)[2] == 3


@pytest.mark.parametrize("kind", [slow("hybrid"), "sliding"])
def test_mlx_lm_knows_the_size_before_its_first_prompt(testbed, kind):
    """The first checkpoint, the system prompt's, comes before the window is full."""
    chat = chats.history(13, system=10, size=30)

    def taken(limit):
        options = {"variables": {"FIXSERVE_CHECKPOINT_BYTES": str(limit)}, "kind": kind}
        with (
            testbed().patched() as lab,
            mlx_lm.serve(lab, prepare=(edit_probes.log_checkpoints,), **options) as server,
        ):
            require(server.chat(chat, max_tokens=1))
            return [int(size) for size in re.findall(r"took (\d+);", lab.log())]

    sizes = taken("1GB")
    assert len(sizes) > 3
    assert len(taken(7 * max(sizes))) == 3
