"""The benchmarks by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fixserve.host.registry import Registry
from fixserve_compat.bench import (
    checkpoints,
    cold_batch,
    constraints,
    gateway,
    launch,
    memory_budget,
    pauses,
    restarts,
    scenes,
    stalling,
    startup,
    throughput,
    translation,
    vision,
    warm_turns,
)
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.installs import environments
from fixserve_compat.matrix.plan import upstreams_of
from fixserve_compat.soak.subjects import SUBJECTS

Measure = Callable[..., list[Comparison]]


def benchmarks(registry: Registry) -> dict[str, Callable[[int], list[Comparison]]]:
    """Each takes the number of pairs to measure."""

    def on(server: str, measure: Measure, *arguments: Any) -> list[Comparison]:
        known = [u for u in upstreams_of(registry) if u.server == server]
        chosen = next((u for u in known if u.version == gateway.BUILD), known[-1])
        with Testbed(environments.build(registry.servers[server], chosen), registry) as testbed:
            return measure(testbed, *arguments)

    suite = {f"startup-{way}": partial(startup.measure, registry, way) for way in startup.WAYS}
    for server in SUBJECTS:
        suite[f"launch-{server}"] = partial(on, server, launch.measure)
    for model, clients in throughput.WORKLOADS:
        run = partial(on, "mlx-lm", throughput.measure, model, clients)
        suite[f"throughput-{model}-{clients}"] = run
    for shape in cold_batch.SHAPES:
        suite[f"cold-batch-{shape}"] = partial(on, "mlx-lm", cold_batch.measure, shape)
    suite["constrained-smollm2"] = partial(on, "mlx-lm", constraints.schema)
    suite["reading-for-calls"] = partial(on, "mlx-lm", constraints.plain_chat)
    suite["throughput-llama-cpp"] = partial(on, "llama-cpp", gateway.llama_cpp_throughput)
    for name in vision.WORKLOADS:
        suite[f"vision-{name}"] = partial(on, "mlx-vlm", vision.measure, name)
    for clients in gateway.CLIENTS:
        run = partial(on, "llama-server", gateway.throughput, clients)
        suite[f"gateway-throughput-{clients}"] = run
    suite["gateway-latency"] = partial(on, "llama-server", gateway.latency)
    suite["gateway-cpu-per-token"] = partial(on, "llama-server", gateway.token_cost)
    for name in warm_turns.NAMES:
        suite[f"warm-turn-{name}"] = partial(
            on, scenes.SETUPS[name].server, warm_turns.added_time, name
        )
    suite["warm-turn-cpu-2000-messages"] = partial(on, "llama-server", warm_turns.long_chat_cpu)
    for api in translation.ROUTES:
        suite[f"translated-{api}"] = partial(on, "llama-cpp", translation.stream, api)
        for server in ("llama-cpp", "llama-server"):
            suite[f"long-history-{api}-{server}"] = partial(
                on, server, translation.long_history, api
            )
    for name in stalling.NUISANCES:
        suite[f"beside-{name}"] = partial(on, "llama-server", stalling.measure, name)
    for name, setup in scenes.SETUPS.items():
        on_it = partial(on, setup.server)
        for tokens in (scenes.SHORT, scenes.LONG):
            run = partial(on_it, partial(checkpoints.first_token, tokens=tokens), name)
            suite[checkpoints.first_token_title(name, tokens)] = run
        suite[f"computed-tokens-{name}"] = partial(on_it, checkpoints.computed_tokens, name)
        if not setup.extra and setup.server != "llama-server":  # which keeps its own
            suite[f"memory-{name}"] = partial(on_it, checkpoints.memory, name)
    for server, kind in restarts.SETUPS:
        suite[f"restart-{server}-{kind}"] = partial(on, server, restarts.first_token, kind)
    for server in restarts.SERVERS:
        suite[f"disk-cost-{server}"] = partial(on, server, restarts.cost)
        suite[f"after-a-pause-{server}"] = partial(on, server, pauses.measure)
    for server in memory_budget.SERVERS:
        suite[f"budget-{server}"] = partial(on, server, memory_budget.measure)
    return {**suite}
