"""Checks that a server's own disk cache gets no request that asked not to be stored."""

import time
from pathlib import Path

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.agents.cases.common import WITH_TEXT_MODELS
from fixserve_compat.llama_cpp import own_cache
from fixserve_compat.storage.restarts import chat
from fixserve_compat.storage.serving import WRITING_SECONDS, model_of, serve
from fixserve_compat.workloads.requests import require

_WITHOUT_FIXSERVES_CACHE = {"FIXSERVE_DISK_CACHE_BYTES": "0"}


def own_files_of_llama_cpp(lab: Lab) -> Evidence:
    """A long private chat is followed by a short one that may be stored."""
    flags = ("--cache", True, "--cache_type", "disk")
    with serve(lab, model_of(lab, "dense"), *flags, variables=_WITHOUT_FIXSERVES_CACHE) as served:
        require(served.ask(chat(6), store=False))
        states = lab.call(own_cache.token_counts, ".cache/llama_cache")
        yield Check.equal("the private chat is not stored", states, [])
        require(served.ask(chat(1, "B")))
    states = lab.call(own_cache.token_counts, ".cache/llama_cache")
    holds = len(states) == 1 and all(ids <= length for length, ids in states)
    yield Check("the other is stored, with no token of the private one", holds, str(states))


def _apc_files(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.safetensors"))


def own_files_of_mlx_vlm(lab: Lab) -> Evidence:
    """A dense model stores blocks, and a hybrid one whole states."""
    for kind in ("dense", "hybrid"):
        folder = lab.directory / f"apc-{kind}"
        variables = {"APC_DISK_ENABLED": "1", "APC_DISK_PATH": str(folder)}
        with serve(lab, model_of(lab, kind), variables=variables) as served:
            require(served.ask(chat(2), store=False))
            again = require(served.ask(chat(2), store=False))
            time.sleep(1)  # a thread of the server's writes them
            yield Check.equal(f"{kind}: the private chat has no file", len(_apc_files(folder)), 0)
            yield Check(
                f"{kind}: memory still serves it", bool(again.cached_tokens), str(again.usage)
            )
            require(served.ask(chat(2, "B")))
            deadline = time.monotonic() + WRITING_SECONDS
            while not _apc_files(folder) and time.monotonic() < deadline:
                time.sleep(0.05)
            files = _apc_files(folder)
            yield Check(f"{kind}: another chat has files", bool(files), f"{len(files)} files")


CASES = [
    Case("llama-cpp.private-requests", own_files_of_llama_cpp),
    Case("mlx-vlm.private-requests", own_files_of_mlx_vlm, versions=WITH_TEXT_MODELS),
]
