"""Makes `python -m module` use the patched module.

`-m` would run the module's source a second time, as `__main__`, with fresh unpatched classes.
Here it gets code that borrows the imported module's names and runs only the main guard.
"""

import ast
import re
import warnings
from types import CodeType, ModuleType
from typing import Any

_BORROW_NAMES = """
globals().update(
    item for item in vars(__import__("sys").modules[{name!r}]).items()
    if not item[0].startswith("__")
)
"""


class _MainGuardLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def get_code(self, name: str) -> CodeType:
        original: CodeType = self._loader.get_code(name)
        body = ast.parse(self._loader.get_source(name) or "").body
        guards = [node for node in body if _is_main_guard(node)]
        if not guards:
            return original
        program = ast.parse(_BORROW_NAMES.format(name=name))
        program.body += guards
        return compile(program, original.co_filename, "exec")


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "'__main__'" in ast.unparse(node.test)


def redirect_main(module: ModuleType) -> None:
    """Make `python -m` run only this module's main guard, with its patched names."""
    spec: Any = module.__spec__
    if spec is None or hasattr(module, "__path__") or isinstance(spec.loader, _MainGuardLoader):
        return
    spec.loader = _MainGuardLoader(spec.loader)
    module.__loader__ = spec.loader
    # runpy warns of the double execution that this prevents.
    warnings.filterwarnings("ignore", re.escape(f"{spec.name!r} found in sys.modules"))
