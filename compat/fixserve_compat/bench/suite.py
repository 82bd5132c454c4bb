"""The benchmarks by name."""

from collections.abc import Callable
from functools import partial

from fixserve.registry import Registry
from fixserve_compat import environments
from fixserve_compat.bench import startup, throughput
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.plan import upstreams_of
from fixserve_compat.testbed import Testbed


def benchmarks(registry: Registry) -> dict[str, Callable[[int], Comparison]]:
    """Each takes the number of pairs to measure."""

    def on_mlx_lm(measure: Callable[..., Comparison], *arguments: object) -> Comparison:
        newest = [u for u in upstreams_of(registry) if u.server == "mlx-lm"][-1]
        with Testbed(environments.build(registry.servers["mlx-lm"], newest), registry) as testbed:
            return measure(testbed, *arguments)

    return {
        **{f"startup-{way}": partial(startup.measure, registry, way) for way in startup.WAYS},
        **{
            f"throughput-{model}-{clients}": partial(on_mlx_lm, throughput.measure, model, clients)
            for model, clients in throughput.WORKLOADS
        },
    }
