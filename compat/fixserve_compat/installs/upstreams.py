"""The upstream releases that the matrix runs on, with the pins that each needs."""

import sys
from dataclasses import replace
from functools import partial

from fixserve_compat.case import Upstream
from fixserve_compat.llama_server.source import RECIPE, add_libraries, build_from_source

_MLX = "mlx[cpu]" if sys.platform == "linux" else "mlx"
_TRANSFORMERS = "transformers==5.27.1"
_PRELOAD_FOR_MLX_LM = (
    "numpy",
    "http.server",
    "huggingface_hub.utils._cache_manager",
    "jinja2.ext",
    "jinja2.sandbox",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.tokenization_gpt2",
    "transformers.models.llama.configuration_llama",
)


def _mlx_lm(version: str, *, mlx: str) -> Upstream:
    return Upstream(
        "mlx-lm",
        version,
        pip=(f"mlx-lm=={version}", f"{_MLX}=={mlx}", _TRANSFORMERS),
        latest=("mlx-lm", _MLX),
        preload=_PRELOAD_FOR_MLX_LM,
    )


def _mlx_vlm(version: str, *pins: str, mlx: str) -> Upstream:
    return Upstream(
        "mlx-vlm",
        version,
        pip=(f"mlx-vlm=={version}", *pins, f"{_MLX}=={mlx}", _TRANSFORMERS),
        latest=("mlx-vlm", _MLX),
        preload=(
            *_PRELOAD_FOR_MLX_LM,
            "fastapi",
            "uvicorn",
            "pydantic.v1",
            "httpx",
            "requests",
            "PIL.Image",
            "transformers.processing_utils",
            "transformers.models.auto.processing_auto",
        ),
    )


def _llama_cpp(version: str, *, prebuilt: bool = False) -> Upstream:
    # PyPI has only source. The image library is left out, to shorten the compile.
    source = (
        f"llama-cpp-python[server]=={version}",
        "--config-setting=cmake.define.LLAVA_BUILD=OFF",
    )
    return Upstream(
        "llama-cpp",
        version,
        pip=() if prebuilt else source,
        conda=(f"llama-cpp-python =={version}", "llama.cpp * cpu*") if prebuilt else (),
        latest=("llama-cpp-python[server]",),
        preload=(
            "numpy",
            "jinja2.sandbox",
            "fastapi",
            "uvicorn",
            "pydantic.v1",
            "pydantic_settings",
        ),
    )


def _llama_cpp_sharing_a_build(version: str) -> Upstream:
    """Return a release that takes its libraries from the newest llama-server.

    That server is built from this release's source, so one compile serves both.
    """
    return replace(
        _llama_cpp(version),
        pip=(
            f"llama-cpp-python[server]=={version}",
            "--config-setting=cmake.define.LLAMA_BUILD=OFF",
        ),
        complete=partial(add_libraries, [f"llama-cpp-python=={version}"]),
        recipe=RECIPE,
    )


def _llama_server(build: str) -> Upstream:
    return Upstream("llama-server", build, conda=(f"llama.cpp =={build} cpu*",))


UPSTREAMS = (
    _mlx_lm("0.30.7", mlx="0.30.6"),
    _mlx_lm("0.31.1", mlx="0.31.1"),
    _mlx_lm("0.31.2", mlx="0.31.1"),  # with a newer mlx it fails every request
    _mlx_lm("0.31.3", mlx="0.32.5"),
    _mlx_lm("0.32.0", mlx="0.32.5"),
    _mlx_lm("0.32.1", mlx="0.32.5"),
    _mlx_lm("0.32.2", mlx="0.32.5"),
    _mlx_vlm("0.4.3", "mlx-lm==0.31.1", mlx="0.31.1"),
    _mlx_vlm("0.6.17", mlx="0.32.5"),
    _mlx_vlm("0.8.6", mlx="0.32.5"),
    _llama_cpp("0.3.16", prebuilt=sys.platform == "linux"),
    _llama_cpp("0.3.23"),
    _llama_cpp_sharing_a_build("0.3.38"),
    _llama_server("8646"),
    _llama_server("9222"),
    Upstream(
        "llama-server",
        "1!1.0.0",
        pip=("llama-cpp-python==0.3.38",),
        latest=("llama-cpp-python",),
        build=build_from_source,
    ),
)
