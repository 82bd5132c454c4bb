"""Keeps a worker running in an upstream's environment, for all the labs that use it."""

from fixserve.descriptors import allow_many_descriptors
from fixserve.host.launch import activating_environment
from fixserve.host.registry import Registry
from fixserve.host.settings import Settings
from fixserve_compat.harness.lab import Lab
from fixserve_compat.harness.spawner import Spawner, plain_environment
from fixserve_compat.installs.environments import Environment
from fixserve_compat.installs.store import bytecode_variables


class Testbed:
    """Hands out patched and unpatched labs of one upstream environment."""

    __test__ = False  # for pytest, which would collect it

    def __init__(self, environment: Environment, registry: Registry) -> None:
        allow_many_descriptors()  # cases and benchmarks open hundreds of connections
        self.environment = environment
        self.registry = registry
        self._unpatched = plain_environment() | bytecode_variables()
        self._spawner = Spawner(environment.python, self._unpatched, environment.preload)
        self._patched = activating_environment(registry, Settings(), self._unpatched)

    def __enter__(self) -> "Testbed":
        return self

    def __exit__(self, *exception: object) -> None:
        self._spawner.close()

    def unpatched(self) -> Lab:
        return Lab(self.environment, self._spawner, self._unpatched)

    def patched(self, *, without: str | None = None) -> Lab:
        """Return a lab with all fixes on, except the one that `without` names."""
        settings = Settings(disable=(without,) if without else ())
        return Lab(self.environment, self._spawner, self._patched | settings.as_variables())
