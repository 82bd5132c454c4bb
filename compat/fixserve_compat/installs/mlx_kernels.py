"""Lets several MLX processes start at once on a machine without Metal.

There MLX compiles its kernels with g++ into a folder that all processes share, and takes no lock.
One may then compile a source that another is rewriting, or load half a library.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

# MLX's command ends in: SOURCE -o LIBRARY.
_COMPILER = """#!/bin/bash
case "${{@: -2:1}} ${{@: -1}}" in "-o "*/mlx/*.so) ;; *) exec {real} "$@" ;; esac
source=${{@: -3:1}} library=${{@: -1}}
own=$(dirname "$library")/$$.so  # a kernel's own name may be too long to add to
trap 'rm -f "$own.cpp" "$own"' EXIT
for _ in 1 2 3 4 5; do
    cp "$source" "$own.cpp" && {real} "${{@:1:$#-3}}" "$own.cpp" -o "$own" &&
        cmp -s "$source" "$own.cpp" && mv "$own" "$library" && exit
done
exit 1
"""
_NAME = "mlx-compiler"


def search_path() -> str:
    """Return this process's PATH, led by a g++ that writes a kernel whole or not at all."""
    from fixserve_compat.installs.store import cached  # an upstream's environment lacks its imports

    path = os.environ.get("PATH", os.defpath)
    real = shutil.which("g++")
    if sys.platform != "linux" or real is None or Path(real).parent.name.startswith(_NAME):
        return path
    script = _COMPILER.format(real=shlex.quote(real))

    def write(folder: Path) -> None:
        (folder / "g++").write_text(script)
        (folder / "g++").chmod(0o755)

    return f"{cached(_NAME, script, write)}{os.pathsep}{path}"
