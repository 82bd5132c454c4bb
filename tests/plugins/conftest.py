import importlib
import sys

import pytest
from support import write

import fixserve

TOY = """
    __version__ = "2.0"

    def greet(name, mark="!"):
        return f"hello {name}{mark}"

    class Base:
        def inherited(self):
            return "inherited"

    class Engine(Base):
        def step(self, size):
            return size

        @classmethod
        def make(cls):
            return cls.__name__
"""


@pytest.fixture
def toy_source(tmp_path, monkeypatch):
    """Write a small library for the host's own tests, without importing it."""
    write(tmp_path / "toy.py", TOY)
    write(tmp_path / "toy_user.py", "from toy import greet as hello")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    fixserve.deactivate()
    for name in ("toy", "toy_user"):
        sys.modules.pop(name, None)


@pytest.fixture
def toy(toy_source):
    return importlib.import_module("toy")
