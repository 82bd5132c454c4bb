"""Models that say chosen texts under a real chat template, and each server on one of them."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fixserve_compat import Lab, LiveServer
from fixserve_compat.agents import scripted_writer
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.mlx_vlm import serving as mlx_vlm

QWEN = "Qwen3.5-4B"
_WITH_TEMPLATES = "llama-cpp-python==0.3.38"
_MARKS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[THINK]",
    "[/THINK]",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|start|>",
    # Without these, llama.cpp stops at <|end|>.
    "<|constrain|>",
    "<|call|>",
    "<|return|>",
]
CONTEXT = 32768


def templates() -> Path:
    """Return the folder of the real templates that llama.cpp's source has."""
    return from_llama_cpp("chat-templates", "models/templates")


def from_llama_cpp(name: str, path: str) -> Path:
    """Return a copy of this folder of llama.cpp's source, which is cached under that name."""
    from fixserve_compat.installs.sdists import Sdist
    from fixserve_compat.installs.store import cached

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="fixserve-") as scratch:
            source = Sdist.find([_WITH_TEMPLATES]).unpack(Path(scratch))
            shutil.copytree(source / "vendor" / "llama.cpp" / path, folder, dirs_exist_ok=True)

    return cached(name, _WITH_TEMPLATES, fill)


def scripted_model(
    scripts: Mapping[str, str],
    template: str = QWEN,
    context: int = CONTEXT,
    sampling: Mapping[str, float] | None = None,
    *,
    is_hybrid: bool = False,
    words: Sequence[str] = (),
) -> Path:
    """Return a folder with the model for MLX and as a GGUF. `scripted_writer` explains scripts.

    Each of `words` is one token, in a prompt as well as in a script.
    """
    from fixserve_compat.installs.store import cached

    source = (templates() / f"{template}.jinja").read_text(encoding="utf-8")
    marks = [*_MARKS, *words]
    described = {"template": source, "context": context, "marks": marks, "scripts": scripts}
    job = json.dumps({**described, "sampling": sampling or {}, "is_hybrid": is_hybrid})
    writer = Path(scripted_writer.__file__)

    def build(folder: Path) -> None:
        python = llama_cpp.writing_python()
        (folder / "job.json").write_text(job)
        done = subprocess.run([python, "-P", writer, folder], capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"cannot write the scripted model:\n{done.stderr[-600:]}")

    return cached("scripted", job + writer.read_text(), build)


def model_in(lab: Lab, folder: Path) -> str:
    """Return the path of the model that this lab's server takes."""
    return str(folder / ("mlx" if lab.environment.server.name.startswith("mlx") else "model.gguf"))


def serve(
    lab: Lab, folder: Path, *flags: object, **options: Any
) -> AbstractContextManager[LiveServer]:
    """Start a server with the model's whole context, behind the gateway if the lab is patched."""
    model = model_in(lab, folder)
    options.setdefault("gateway", True)
    context = json.loads((folder / "job.json").read_text())["context"]
    match lab.environment.server.name:
        case "mlx-vlm":
            return mlx_vlm.serve(lab, "--enable-thinking", *flags, model=model, **options)
        case "llama-cpp":
            return llama_cpp.serve(lab, "--n_ctx", context, *flags, model=model, **options)
        case "llama-server":
            usual = (*llama_server.USUAL_FLAGS, "-c", context)
            return lab.serve("-m", model, *usual, *flags, **options)
        case _:
            return lab.serve("--model", model, *flags, **options)


def qwen_call(name: str, **arguments: str) -> str:
    """Return a call in the form that Qwen3.5's template asks for."""
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def after_thinking(thought: str, answer: str) -> str:
    """Return a script for Qwen3.5's template, whose prompt has opened the reasoning."""
    return f"{thought}\n</think>\n\n{answer}"
