"""The benchmarks by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fixserve.registry import Registry
from fixserve_compat import environments
from fixserve_compat.bench import checkpoints, gateway, startup, throughput, vision
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.plan import upstreams_of
from fixserve_compat.testbed import Testbed

Measure = Callable[..., list[Comparison]]


def benchmarks(registry: Registry) -> dict[str, Callable[[int], list[Comparison]]]:
    """Each takes the number of pairs to measure."""

    def on_release(
        server: str, version: str | None, measure: Measure, *arguments: Any
    ) -> list[Comparison]:
        known = [u for u in upstreams_of(registry) if u.server == server]
        chosen = next((u for u in known if u.version == version), known[-1])
        with Testbed(environments.build(registry.servers[server], chosen), registry) as testbed:
            return measure(testbed, *arguments)

    def on_newest(server: str, measure: Measure, *arguments: Any) -> list[Comparison]:
        return on_release(server, None, measure, *arguments)

    suite = {f"startup-{way}": partial(startup.measure, registry, way) for way in startup.WAYS}
    for model, clients in throughput.WORKLOADS:
        run = partial(on_newest, "mlx-lm", throughput.measure, model, clients)
        suite[f"throughput-{model}-{clients}"] = run
    for name in vision.WORKLOADS:
        suite[f"vision-{name}"] = partial(on_newest, "mlx-vlm", vision.measure, name)
    for clients in gateway.CLIENTS:
        run = partial(on_release, "llama-server", gateway.BUILD, gateway.throughput, clients)
        suite[f"gateway-throughput-{clients}"] = run
    suite["gateway-latency"] = partial(on_release, "llama-server", gateway.BUILD, gateway.latency)
    for name, setup in checkpoints.SETUPS.items():
        suite[f"first-token-{name}"] = partial(
            on_newest, setup.server, checkpoints.first_token, name
        )
        if not setup.extra:
            suite[f"memory-{name}"] = partial(on_newest, setup.server, checkpoints.memory, name)
    return {**suite}
