"""Runs a module as `python -m MODULE ARGS` does, without the current folder on the path.

With it, a file in that folder could stand in for any module.
"""

import sys

if __name__ == "__main__":
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        del sys.path[0]
    import runpy

    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
