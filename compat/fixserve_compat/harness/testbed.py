"""Keeps workers running in an upstream's environment, for all the labs that use it."""

import sys

from fixserve.descriptors import allow_many_descriptors
from fixserve.host.launch import activating_environment, lent_paths
from fixserve.host.registry import Registry
from fixserve.host.settings import Settings
from fixserve_compat.harness.lab import Lab
from fixserve_compat.harness.spawner import Preload, Spawner, Spawners, plain_environment
from fixserve_compat.installs.environments import Environment
from fixserve_compat.installs.store import bytecode_variables

# These are read when a worker starts, so a job cannot set them. Models are downloaded
# beforehand. glibc would spend a fifth of a short job's time on returning memory to the system
# and taking it back, page by page.
_FOR_UPSTREAM_WORKERS = {
    "HF_HUB_OFFLINE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "MALLOC_TOP_PAD_": str(2**24),
}
_PLUGINS = ("fixserve_patches.plugin", "fixserve_compat.plugin")
_IN_A_SERVER = ("fixserve.boot.startup", *_PLUGINS)
_IN_A_GATEWAY = ("fixserve_cli.main", "fixserve.gateway.run", *_PLUGINS)


class Testbed:
    """Hands out patched and unpatched labs of one upstream environment.

    With `fresh_gateways`, no gateway is a fork, so that its time and memory are a user's.
    """

    __test__ = False  # for pytest, which would collect it

    def __init__(
        self, environment: Environment, registry: Registry, *, fresh_gateways: bool = False
    ) -> None:
        allow_many_descriptors()  # cases and benchmarks open hundreds of connections
        self.environment = environment
        self.registry = registry
        self._unpatched = plain_environment() | bytecode_variables()
        self._patched = activating_environment(registry, Settings(), self._unpatched)

        variables = self._unpatched | _FOR_UPSTREAM_WORKERS
        libraries = Preload(environment.preload)
        fixes = Preload(_IN_A_SERVER, lent_paths())
        self._spawners = Spawners(
            plain=Spawner(environment.python, variables, libraries),
            patched=Spawner(environment.python, variables, libraries, fixes),
            gateway=None if fresh_gateways else self._gateway_spawner(),
        )

    def __enter__(self) -> "Testbed":
        return self

    def __exit__(self, *exception: object) -> None:
        self._spawners.close()

    def unpatched(self) -> Lab:
        return Lab(self.environment, self._spawners, self._unpatched)

    def patched(self, *, without: str | None = None) -> Lab:
        """Return a lab with all fixes on, except the one that `without` names."""
        settings = Settings(disable=(without,) if without else ())
        return Lab(self.environment, self._spawners, self._patched | settings.as_variables())

    def _gateway_spawner(self) -> Spawner:
        modules = list(_IN_A_GATEWAY)
        if backend := self.environment.server.backend:
            modules.append(backend.partition(":")[0])
        return Spawner(sys.executable, self._unpatched, Preload(modules))
