"""llama-cpp-python's budget with a GPU. This is a simulation, in the real server.

Either ggml's CPU device poses as a GPU, or layers really go to llama.cpp's RPC worker on loopback.
"""

import socket
import subprocess
from pathlib import Path

import device_probes
import pytest
from support import eventually

from fixserve_compat.harness.live import free_port
from fixserve_compat.llama_cpp.serving import serve, tiny_gguf
from fixserve_compat.llama_server.source import RPC_WORKER
from fixserve_compat.workloads.chats import computed_tokens, history
from fixserve_compat.workloads.requests import require
from fixserve_patches.llama_cpp.adapter.allocations import Allocations
from fixserve_patches.llama_cpp.adapter.devices import Device, Place
from fixserve_patches.llama_cpp.fixes.memory_budget.costs import Costs, Shape

MB, MIB = 10**6, 2**20
LATER = [pytest.param(version, marks=pytest.mark.slow) for version in ("0.3.23", "0.3.38")]
every_release = pytest.mark.parametrize("version", ["0.3.16", *LATER])


def sizes_after_an_edit(server):
    """Return the status's sizes, once a hybrid has resumed an edited chat from a checkpoint."""
    chat = history(2, system=300)
    require(server.chat(chat, max_tokens=2))
    chat[-2:] = [{"role": "user", "content": "Never mind."}]
    assert computed_tokens(require(server.chat(chat, max_tokens=2))) < 100
    return sizes_of(server)


def sizes_of(server):
    return server.get("/fixserve/status").events[0]


@every_release
def test_a_model_larger_than_the_host_has_a_budget_on_a_discrete_gpu(testbed, version):
    assert Path(tiny_gguf("hybrid")).stat().st_size > 8 * MIB
    gpu = (device_probes.cpu_poses_as, "CUDA", 80_000 * MB, 8 * MIB)
    with (
        testbed(version, "llama-cpp").patched() as lab,
        serve(lab, kind="hybrid", prepare=gpu) as server,
    ):
        memory = sizes_after_an_edit(server)["memory_bytes"]
    assert memory["held"] < MB < memory["budget"] == 8 * MIB


@every_release
@pytest.mark.parametrize(
    ("back_end", "working_set", "budget"),
    [
        ("MTL", 600 * MIB, 600 * MIB),
        pytest.param("Metal", 10 * MIB, 900 * MIB, marks=pytest.mark.slow),
        pytest.param("Vulkan", 600 * MIB, 900 * MIB, marks=pytest.mark.slow),
    ],
)
def test_unified_memory_counts_all_buffers(testbed, version, back_end, working_set, budget):
    gpu = (device_probes.cpu_poses_as, back_end, working_set, 900 * MIB)
    with (
        testbed(version, "llama-cpp").patched() as lab,
        serve(lab, kind="hybrid", prepare=gpu) as server,
    ):
        memory = sizes_after_an_edit(server)["memory_bytes"]
    assert memory["budget"] == budget
    assert Path(tiny_gguf("hybrid")).stat().st_size < memory["held"] < budget


@pytest.fixture
def rpc_worker(testbed):
    port = free_port()
    program = Path(testbed(None, "llama-server").environment.binary).with_name(RPC_WORKER)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-t", "1", "-p", str(port)], stdout=subprocess.DEVNULL) as rpc:
        try:
            eventually(listens)
            yield f"127.0.0.1:{port}"
        finally:
            rpc.kill()


@pytest.mark.full
def test_offloaded_layers_and_their_kv_cache_are_not_counted(testbed, rpc_worker):
    def held(*flags):
        gpu = (device_probes.with_rpc_worker, rpc_worker, 1000 * MIB)
        with serve(lab, "--n_ctx", 1024, *flags, kind="wide", prepare=gpu) as server:
            return sizes_of(server)["memory_bytes"]["held"] / MIB

    # Each of four layers has 2 MiB of weights and 16 of KV cache. Each of two tables has 12.
    with testbed("0.3.38", "llama-cpp").patched() as lab:
        assert held("--n_gpu_layers", 0) == pytest.approx(24 + 4 * 18, abs=1)
        assert held("--n_gpu_layers", 3) == pytest.approx(12 + 2 * 18, abs=1)
        assert held("--n_gpu_layers", -1, "--use_mmap", False) == pytest.approx(12, abs=1)
        assert held("--n_gpu_layers", -1, "--offload_kqv", False) == pytest.approx(76, abs=1)


@pytest.mark.full
def test_a_hybrid_on_an_rpc_worker_keeps_checkpoints_on_a_smaller_host(testbed, rpc_worker):
    assert Path(tiny_gguf("deltanet")).stat().st_size > 20 * MIB
    gpu = (device_probes.with_rpc_worker, rpc_worker, 20 * MIB)
    with (
        testbed("0.3.38", "llama-cpp").patched() as lab,
        serve(lab, "--n_gpu_layers", -1, kind="deltanet", prepare=gpu) as server,
    ):
        assert sizes_after_an_edit(server)["memory_bytes"]["budget"] == 20 * MIB


@pytest.mark.parametrize(
    ("gpu", "on_gpu", "for_transfers", "weights", "context"),
    [
        (Device("CUDA0", Place.ELSEWHERE), "CUDA0", "CUDA_Host", 10_000, 1000),
        (Device("MTL0", Place.WIRED), "MTL0_Mapped", "CPU", 40_000, 4500),
    ],
)
def test_a_mapping_that_spans_the_whole_file_counts_only_what_is_used(
    gpu, on_gpu, for_transfers, weights, context
):
    log = f"""\
load_tensors:   CPU_Mapped model buffer size = 40000.00 MiB
load_tensors: {on_gpu:>12} model buffer size = 30000.00 MiB
llama_context: {for_transfers:>10}  output buffer size =     0.95 MiB
llama_kv_cache:        CPU KV buffer size =  1000.00 MiB
llama_kv_cache: {gpu.buffer_name:>10} KV buffer size =  3000.00 MiB
sched_reserve: {gpu.buffer_name:>10} compute buffer size =   500.00 MiB
sched_reserve: {for_transfers:>10} compute buffer size =    70.00 MiB"""
    allocations = Allocations()
    for line in log.splitlines():
        allocations.read(line)
    shape = Shape(40_000 * MIB, 248_320, 5120, 24, 256, False, True)
    costs = Costs(shape, allocations, [gpu])
    assert (round(costs.weights / MIB), round(costs.context / MIB)) == (weights, context)
