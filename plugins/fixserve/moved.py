"""Keeps the import paths of released versions working, for modules that have moved since."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_HOST = "activation interpreter launch native patching permanent registry seams selection settings"
MOVED_MODULES = {name: f"host.{name}" for name in (*_HOST.split(), "target")}
MOVED_MODULES |= {"body": "protocol.body", "request_hooks": "serving.pipeline"}
MOVED_MODULES |= {"metrics": "status.metrics", "remote": "status.remote"}
_GATEWAY = {"delivery": "retrying_response", "door": "request_gate", "exchange": "call"}
_GATEWAY |= {"keeper": "process_supervisor", "link": "child_client"}
MOVED_MODULES |= {f"gateway.{old}": f"gateway.{new}" for old, new in _GATEWAY.items()}
MOVED_MODULES["gateway.sse"] = "protocol.sse"
_RENAMED = {"Delivery": "RetryingResponse", "Door": "RequestGate", "Errand": "RequestState"}
_RENAMED |= {"Keeper": "ProcessSupervisor", "Link": "ChildClient"}


class _Finder:
    """Asked last, so only an import that would fail pays for it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        is_moved = package == "fixserve" and old in MOVED_MODULES
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        module = import_module(f"fixserve.{MOVED_MODULES[stand_in.__name__.partition('.')[2]]}")
        names = vars(module)
        names |= {old: names[new] for old, new in _RENAMED.items() if new in names}
        sys.modules[stand_in.__name__] = module


sys.meta_path.append(_Finder())
