"""Collects the model configs in mlx-lm's own tests, by running each until it builds a model."""

import copy
import dataclasses
import inspect
import json
import pkgutil
import sys
import unittest
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

Config = dict[str, Any]


class _BuiltError(Exception):
    """Ends a test, or one of its subtests, once its config is known."""


def collect(tests_folder: str) -> dict[str, list[Config]]:
    """Return the configs of each architecture. Those that upstream runs a model with come first."""
    found: dict[str, list[Config]] = {}
    given: dict[int, tuple[Any, Config]] = {}
    for name, module in _architectures():
        found[name] = []
        _note_configs(module.ModelArgs, given)
        _stop_at_model(module.Model, given, found[name].append)
    for test in sorted(_tests(Path(tests_folder)), key=lambda test: "runner" not in _source(test)):
        test.run(unittest.TestResult())
    return dict(json.loads(json.dumps(found, default=dataclasses.asdict)))


def _architectures() -> Iterator[tuple[str, Any]]:
    package = import_module("mlx_lm.models")
    for entry in pkgutil.iter_modules(package.__path__):
        # Some need Metal to be imported, and one exits for want of a package.
        with suppress(ImportError, RuntimeError, SystemExit):
            module = import_module(f"{package.__name__}.{entry.name}")
            model = getattr(module, "Model", None)
            if hasattr(module, "ModelArgs") and getattr(model, "__module__", "") == module.__name__:
                yield entry.name, module


def _note_configs(kind: Any, given: dict[int, tuple[Any, Config]]) -> None:
    """Record in `given` the config that each instance of a ModelArgs class is made from.

    Copies are taken first, because these classes edit what they are given.
    """
    construct = kind.__init__
    from_dict = kind.from_dict.__func__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        names = list(inspect.signature(construct).parameters)[1:]
        config = copy.deepcopy(dict(zip(names, args, strict=False)) | kwargs)
        construct(self, *args, **kwargs)
        given[id(self)] = (self, config)

    def read(cls: Any, params: Config) -> Any:
        config = copy.deepcopy(params)
        made = from_dict(cls, params)
        given[id(made)] = (made, config)
        return made

    init.__signature__ = inspect.signature(construct)  # type: ignore[attr-defined]
    kind.__init__ = init
    kind.from_dict = classmethod(read)


def _stop_at_model(
    kind: Any, given: dict[int, tuple[Any, Config]], keep: Callable[[Config], None]
) -> None:
    """Make a Model class pass its config to `keep` and end the test, instead of being built."""

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        model_args, *_ = (*args, *kwargs.values())
        _, config = given[id(model_args)]
        keep(config)
        raise _BuiltError

    kind.__init__ = init


def _tests(folder: Path) -> Iterator[unittest.TestCase]:
    """Yield the tests that may build a model, starting with those of test_models.py."""
    sys.path.insert(0, str(folder))
    for file in sorted(folder.glob("test_*.py"), key=lambda file: file.stem != "test_models"):
        if "ModelArgs" not in file.read_text(encoding="utf-8"):
            continue
        try:
            module = import_module(file.stem)
        except ImportError:  # Some need packages for training.
            continue
        for kind in vars(module).values():
            if isinstance(kind, type) and issubclass(kind, unittest.TestCase):
                tests = map(kind, unittest.defaultTestLoader.getTestCaseNames(kind))
                yield from (test for test in tests if "model" in _source(test).lower())


def _source(test: unittest.TestCase) -> str:
    return inspect.getsource(getattr(test, test.id().rpartition(".")[2]))
