"""Starts each server as a user would, and asks it for its device and the model's context."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from fixserve_compat.architectures.session.machine import peak_bytes
from fixserve_compat.architectures.subject import Model
from fixserve_compat.harness.lab import Lab
from fixserve_compat.harness.live import LiveServer
from fixserve_compat.harness.memory import family
from fixserve_compat.llama_cpp.inside import trained_context
from fixserve_compat.mlx_lm.architectures import VARIABLES
from fixserve_compat.mlx_lm.inside.device import device_name
from fixserve_compat.mlx_vlm import serving as mlx_vlm
from fixserve_compat.storage.serving import folder_of

# The llama.cpp servers allocate this much at the start, and no session is longer.
_CONTEXT = 8192
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len")
_SECONDS_AFTER_A_FAILURE = 5
_SECONDS_TO_DIE = 60


@contextmanager
def started(lab: Lab, model: Model) -> Iterator[LiveServer]:
    """Run the server with its disk cache in the lab's folder, and leave no process of it behind.

    It is ended as a service manager would end it, which gives it time to save its caches.
    """
    with _start(lab, model) as server:
        seconds_to_save: float = _SECONDS_AFTER_A_FAILURE
        try:
            yield server
            seconds_to_save = server.timeout
        finally:
            processes = _processes(server)
            for process in processes[:1]:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
            _wait_for(processes[:1], seconds_to_save)
            # A gateway's child would hold its copy of the model while the next one loads.
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            _wait_for(processes, _SECONDS_TO_DIE)


def _start(lab: Lab, model: Model) -> AbstractContextManager[LiveServer]:
    variables = VARIABLES | {"FIXSERVE_CACHE_DIR": str(folder_of(lab).parent)}
    options: dict[str, Any] = {"variables": variables, "fresh": True, "seconds": model.seconds}
    match lab.environment.server.name:
        case "mlx-vlm":
            return mlx_vlm.serve(lab, model=model.path, **options)
        case "llama-server":
            return lab.serve("-m", model.path, "-c", _CONTEXT, "--metrics", **options)
        case "llama-cpp":
            # By default it uses no GPU, and keeps a megabyte of logits for each token.
            flags = ("--n_ctx", _CONTEXT, "--n_gpu_layers", -1, "--logits_all", False)
            where = ("--host", "127.0.0.1", "--model", model.path)
            return lab.serve(*where, *flags, ready="/docs", **options)
        case _:
            return lab.serve("--model", model.path, **options)


def peak_memory(server: LiveServer) -> int | None:
    """Return the sum of its processes' peaks, a gateway's included."""
    return sum(peak_bytes(process.pid) or 0 for process in _processes(server)) or None


def _processes(server: LiveServer) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        if server.process and server.process.poll() is None:
            return family(server)
    return []


def _wait_for(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)


def context_of(lab: Lab, model: Model, server: LiveServer) -> int:
    """Return how many tokens both the model and the running server allow."""
    match lab.environment.server.name:
        case "llama-server":
            trained = server.get("/v1/models").events[0]["data"][0]["meta"].get("n_ctx_train")
        case "llama-cpp":
            trained = lab.call(trained_context, model.path)
        case _:
            config = json.loads(Path(model.path, "config.json").read_bytes())
            config = next((config[name] for name in _TEXT_CONFIGS if config.get(name)), config)
            trained = next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
    return min(int(trained or _CONTEXT), _CONTEXT)


def device_of(lab: Lab) -> str:
    """Return what the model runs on, once this unpatched lab has served it."""
    if binary := lab.environment.binary:
        listing = subprocess.run([binary, "--list-devices"], capture_output=True, text=True).stdout
        gpus = re.findall(r"^ +(?!BLAS)(\w+): (.+) \([1-9]\d* MiB", listing, re.MULTILINE)
    elif lab.environment.server.name == "llama-cpp":
        gpus = re.findall(r"using device (\S+) \((.+?)\)(?: \(| -)", lab.log())
    else:
        return str(lab.call(device_name))
    return ", ".join(f"{name} ({kind})" for name, kind in dict.fromkeys(gpus)) or "the CPU"
