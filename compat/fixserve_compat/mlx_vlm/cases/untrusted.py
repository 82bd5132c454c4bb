"""Cases in which a request names a model that comes with code."""

import json
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.mlx_vlm.serving import ask, question, serve, tiny_gemma
from fixserve_compat.workloads.untrusted import has_run, not_run, with_code

FIX = "mlx-vlm.untrusted-code"
_MODEL_FILE: dict[str, Any] = {"model_file": "own.py"}
_TOKENIZER: dict[str, Any] = {
    "tokenizer_class": "Own",
    "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]},
}


def model_with_code(lab: Lab) -> Evidence:
    """One folder has a `model_file`, and another a tokenizer of its own."""
    changes = {"config.json": _MODEL_FILE, "tokenizer_config.json": _TOKENIZER}
    body = question(lab, "Hi", max_tokens=1)
    modules = str(lab.directory / "modules")
    with serve(lab, variables={"HF_MODULES_CACHE": modules}) as server:
        for file, change in changes.items():
            folder = with_code(tiny_gemma(lab), lab.directory / file[:6], file, change)
            reply = ask(server, body | {"model": str(folder)})
            yield next(not_run(file, folder, reply))
        reply = ask(server, body)
        yield Check("the next request is served", reply.ok, str(reply))


def load_processor(model: str, folder: str) -> None:
    """Load a processor as the server does for a request. That model's weights would not fit."""
    server = import_module("mlx_vlm.server.app")
    server.get_cached_model(model)
    import_module("mlx_vlm.models.inkling")
    with suppress(Exception):
        import_module("mlx_vlm.utils").load_processor(Path(folder), trust_remote_code=False)


def processor_that_always_trusts(lab: Lab) -> Evidence:
    """Inkling's processor runs a tokenizer's code even when it is told not to."""
    folder = with_code(tiny_gemma(lab), lab.directory / "own", "tokenizer_config.json", _TOKENIZER)
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps({"model_type": "inkling_mm_model"}))
    modules = {"HF_MODULES_CACHE": str(lab.directory / "modules")}
    lab.call(load_processor, tiny_gemma(lab), str(folder), variables=modules)
    yield Check("its code does not run", not has_run(folder))


CASES = [Case(FIX, model_with_code), Case(FIX, processor_that_always_trusts, versions=">=0.8")]
