"""Serves SmolLM3-3B, a trained model, on either llama.cpp server. It is a download of 6 GB."""

from contextlib import contextmanager

from fixserve_compat.bench.gateway import SMOLLM3
from fixserve_compat.llama_cpp import serving as llama_cpp

SERVERS = ["llama-cpp", "llama-server"]
SECONDS = 3600


@contextmanager
def serving_smollm3(lab, context, *more):
    """Give a running server, behind the gateway if the lab is patched."""
    model = SMOLLM3.path()
    options = {"gateway": True, "seconds": 300}
    if lab.environment.server.name == "llama-cpp":
        flags = ["--n_ctx", context, "--logits_all", "false", "--n_threads", 2, *more]
        serving = llama_cpp.serve(lab, *flags, model=model, **options)
    else:
        serving = lab.serve("-m", model, "-c", context, "-np", 1, "-t", 2, *more, **options)
    with lab, serving as server:
        server.timeout = SECONDS
        yield server
