"""Injects what a GPU or a slow network does into the real servers, also behind the gateway.

The file `fault` in the server's folder says what happens in each step of the model:

- slow SECONDS: the step waits, with the CPU idle.
- hang: one step never ends. The file is then removed.
- error: this step and all later ones in this process fail, as after a Metal error. Removed too.
- always: every step fails, in every process.
- poison: as error, but only for a step of 100 tokens or more, and the file stays.

The file `download` holds the seconds that loading a model waits.
"""

import os
import sys
import time
from importlib import import_module
from pathlib import Path

METAL_ERROR = "[METAL] Command buffer execution failed: Internal Error (injected)"

_SITECUSTOMIZE = """
import sys
if "--port" in sys.orig_argv and "fixserve_cli" not in sys.orig_argv:
    __import__("runpy").run_path({path!r})["inject"](*{arguments!r})
"""
# For builds whose libllama is a shared library.
_SHIM = r"""
#include <stdio.h>
#include <string.h>
#include <unistd.h>
typedef struct { int n_tokens; void *arrays[6]; } llama_batch;
WEAK int llama_decode(void *context, llama_batch batch);
int REPLACEMENT(llama_decode)(void *context, llama_batch batch) {
    static int failed;
    char fault[16] = "";
    float seconds = 0;
    FILE *file = fopen("fault", "r");
    if (file) { fscanf(file, "%15s %f", fault, &seconds); fclose(file); }
    usleep(seconds * 1e6);
    if (!strcmp(fault, "hang")) { unlink("fault"); for (;;) pause(); }
    if (!strcmp(fault, "error")) { unlink("fault"); failed = 1; }
    if (!strcmp(fault, "poison") && batch.n_tokens >= 100) failed = 1;
    if (failed || !strcmp(fault, "always")) return -3;
    return ORIGINAL(llama_decode)(context, batch);
}
INTERPOSE(llama_decode)
"""
_failed = False


def variables_for(lab):
    """Return the variables with which `lab.serve` starts a server that obeys the files."""
    from preloading import preloaded  # a server runs this file too, with no tests on its path

    server = lab.environment.server.name
    if server == "llama-server":
        return preloaded(_SHIM, lab.directory / "shim.so")
    return injecting(lab, __file__, server)


def injecting(lab, path, *arguments):
    """Return the variables that make a Python server first call `inject` of the file at `path`."""
    folder = lab.directory / "injected"
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(path=path, arguments=arguments))
    return {"PYTHONPATH": str(folder)}


def set_fault(lab, fault):
    (lab.directory / "fault").write_text(fault)


def _step_fails():
    global _failed
    text = Path("fault").read_text() if os.path.exists("fault") else ""
    fault, _, seconds = text.strip().partition(" ")
    time.sleep(float(seconds or 0))
    if fault in ("hang", "error"):
        os.unlink("fault")
    if fault == "hang":
        time.sleep(10_000)
    if fault == "error":
        _failed = True
    return _failed or fault == "always"


def _before(owner, name, action):
    original = getattr(owner, name)

    def changed(*args, **kwargs):
        return action() or original(*args, **kwargs)

    setattr(owner, name, changed)


def _code_if_failed():
    return -3 if _step_fails() else 0


def _raise_if_failed():
    if _step_fails():
        raise RuntimeError(METAL_ERROR)


def _download():
    if os.path.exists("download"):
        print("downloading (injected)", file=sys.stderr, flush=True)
        time.sleep(float(Path("download").read_text()))


def inject(server):
    if server == "llama-cpp":
        _before(import_module("llama_cpp.llama_cpp"), "llama_decode", _code_if_failed)
    elif server == "mlx-lm":
        _before(import_module("mlx_lm.models.llama").Model, "__call__", _raise_if_failed)
        _before(import_module("mlx_lm.utils"), "load_model", _download)
    else:
        model = import_module("mlx_vlm.models.gemma4.language").LanguageModel
        _before(model, "__call__", _raise_if_failed)
        _before(import_module("mlx_vlm.utils"), "load_model", _download)
