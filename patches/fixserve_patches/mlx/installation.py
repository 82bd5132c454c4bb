"""Says how an MLX server is installed.

On Linux, MLX's back end is a package that the user chooses.
"""

import shlex
import sys

from fixserve import FixserveError
from fixserve.host.interpreter import ask

# Importing MLX takes a while, so that is tried only where its library is not in the usual place.
_HAS_BACK_END = """
import glob, importlib.util, os
spec = importlib.util.find_spec("mlx")
folders = spec and spec.submodule_search_locations or ()
answer = any(glob.glob(os.path.join(glob.escape(f), "lib*", "libmlx.*")) for f in folders)
if not answer:
    try:
        import mlx.core
        answer = True
    except ImportError:
        pass
"""


def install_command(distribution: str) -> str:
    """Return the command that installs a server on this system."""
    back_end = " --with 'mlx[cpu]'" if sys.platform == "linux" else ""
    return f"uv tool install {distribution}{back_end}"


def check_back_end(python: str) -> None:
    """Raise `FixserveError` if MLX has no back end for this Python."""
    if sys.platform == "linux" and not ask(python, _HAS_BACK_END):
        raise FixserveError(
            f"MLX has no back end for {python}. Install one: "
            f"uv pip install --python {shlex.quote(python)} 'mlx[cpu]'\n"
            "For an NVIDIA GPU, take 'mlx[cuda12]' or 'mlx[cuda13]'. That Python's pip will do too."
        )
