"""Where things live in llama-cpp-python. Importing this does not import it."""

from typing import Any

from fixserve_patches.lazy import LazyModule
from fixserve_patches.lazy import Wrapped as Wrapped

NAME = "llama-cpp"

LLAMA = "llama_cpp.llama:Llama"
INTERNALS = "llama_cpp._internals"
APP = "llama_cpp.server.app"


native: Any = LazyModule("llama_cpp.llama_cpp")
