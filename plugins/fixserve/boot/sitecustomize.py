"""Installs the start-up stub, then hands over to the `sitecustomize` that this one displaced."""

import os
import sys


def _start() -> None:
    boot = __import__("_fixserve_boot")
    packages = os.environ.get("_FIXSERVE_WATCH", "").split(",")
    lent_paths = os.environ.get("_FIXSERVE_LEND", "").split(os.pathsep)
    boot.install(packages, lent_paths, announce=True)

    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _start()
