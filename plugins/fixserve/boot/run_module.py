"""Runs a module as `python -m MODULE ARGS` does, without the current folder on the path.

With it, a file in that folder could stand in for any module.
"""

import sys

if __name__ == "__main__":
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        del sys.path[0]
    import gc
    import runpy
    from importlib.util import find_spec

    del sys.argv[0]
    # This imports the module's packages, as runpy would. Collecting meanwhile finds next to no
    # garbage, and lengthens each start, and so the wait of clients after a crash.
    gc.disable()
    spec = find_spec(sys.argv[0])
    if spec is not None and spec.submodule_search_locations is not None:
        find_spec(f"{spec.name}.__main__")
    gc.freeze()  # or mlx-vlm would go through all modules after each reply, for over 100 ms
    gc.enable()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
