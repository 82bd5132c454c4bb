"""The benchmarks by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fixserve.registry import Registry
from fixserve_compat import environments
from fixserve_compat.bench import checkpoints, startup, throughput
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.plan import upstreams_of
from fixserve_compat.testbed import Testbed

Measure = Callable[..., list[Comparison]]


def benchmarks(registry: Registry) -> dict[str, Callable[[int], list[Comparison]]]:
    """Each takes the number of pairs to measure."""

    def on_newest(server: str, measure: Measure, *arguments: Any) -> list[Comparison]:
        newest = [upstream for upstream in upstreams_of(registry) if upstream.server == server][-1]
        with Testbed(environments.build(registry.servers[server], newest), registry) as testbed:
            return measure(testbed, *arguments)

    suite = {f"startup-{way}": partial(startup.measure, registry, way) for way in startup.WAYS}
    for model, clients in throughput.WORKLOADS:
        run = partial(on_newest, "mlx-lm", throughput.measure, model, clients)
        suite[f"throughput-{model}-{clients}"] = run
    for name, setup in checkpoints.SETUPS.items():
        suite[f"first-token-{name}"] = partial(
            on_newest, setup.server, checkpoints.first_token, name
        )
        if not setup.extra:
            suite[f"memory-{name}"] = partial(on_newest, setup.server, checkpoints.memory, name)
    return {**suite}
