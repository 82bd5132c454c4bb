"""The benchmarks by name."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from fixserve.host.registry import Registry
from fixserve_compat.agents.long_session import AGENTS
from fixserve_compat.bench import (
    agents,
    checkpoints,
    cold_batch,
    constraints,
    drafts,
    gateway,
    launch,
    loops,
    memory_budget,
    pauses,
    read_ahead,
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
# Takes the number of pairs to measure.
Benchmark = Callable[[int], list[Comparison]]
# These download 6 GB, so they run only if a pattern asks for them.
ON_REQUEST = (
    "throughput-llama-cpp-smollm3",
    "gateway-throughput-1-smollm3",
    "drafts-llama-cpp-smollm3",
    "drafts-llama-server-smollm3",
)


def benchmarks(registry: Registry) -> dict[str, Benchmark]:
    """Return every benchmark, in the order to run them."""
    suite: dict[str, Benchmark] = {}

    def add(name: str, server: str, measure: Measure, *arguments: Any) -> None:
        suite[name] = partial(_run_on, registry, server, measure, *arguments)

    for way in startup.WAYS:
        suite[f"startup-{way}"] = partial(startup.measure, registry, way)
    for server in SUBJECTS:
        add(f"launch-{server}", server, launch.measure)
    _add_speeds(add)
    add("drafts-that-lose", "mlx-lm", drafts.losing)
    for server in drafts.SERVERS:
        on_newest = partial(_run_on, registry, server, drafts.trained, build=None)
        suite[f"drafts-{server}-smollm3"] = on_newest
    _add_gateway_costs(add)
    _add_caches(add)
    for server in read_ahead.SERVERS:
        add(f"during-a-read-ahead-{server}", server, read_ahead.measure)
    for agent, server, kind in product(AGENTS, agents.SERVERS, agents.KINDS):
        add(f"agent-{agent}-{server}-{kind}", server, agents.measure, agent, kind)
    return suite


def _run_on(
    registry: Registry,
    server: str,
    measure: Measure,
    *arguments: Any,
    build: str | None = gateway.BUILD,
) -> list[Comparison]:
    """Run on that `build` if the server has one, and otherwise on its newest release."""
    known = [upstream for upstream in upstreams_of(registry) if upstream.server == server]
    chosen = next((each for each in known if each.version == build), known[-1])
    environment = environments.build(registry.servers[server], chosen)
    with Testbed(environment, registry, fresh_gateways=True) as testbed:
        return measure(testbed, *arguments)


def _add_speeds(add: Callable[..., None]) -> None:
    for model, clients in throughput.WORKLOADS:
        add(f"throughput-{model}-{clients}", "mlx-lm", throughput.measure, model, clients)
    for shape in cold_batch.SHAPES:
        add(f"cold-batch-{shape}", "mlx-lm", cold_batch.measure, shape)
    add("constrained-smollm2", "mlx-lm", constraints.schema)
    add("reading-for-calls", "mlx-lm", constraints.plain_chat)
    for server in SUBJECTS:
        add(f"loop-guard-{server}", server, loops.measure)
    for trained in (gateway.SMOLLM2, gateway.SMOLLM3):
        name = f"throughput-llama-cpp{trained.suffix}"
        add(name, "llama-cpp", gateway.llama_cpp_throughput, trained)
    for name in vision.WORKLOADS:
        add(f"vision-{name}", "mlx-vlm", vision.measure, name)
    for trained, clients in gateway.WORKLOADS:
        name = f"gateway-throughput-{clients}{trained.suffix}"
        add(name, "llama-server", gateway.throughput, trained, clients)


def _add_gateway_costs(add: Callable[..., None]) -> None:
    add("gateway-latency", "llama-server", gateway.latency)
    add("gateway-cpu-per-token", "llama-server", gateway.token_cost)
    for name in warm_turns.NAMES:
        add(f"warm-turn-{name}", scenes.SETUPS[name].server, warm_turns.added_time, name)
    add("warm-turn-cpu-2000-messages", "llama-server", warm_turns.long_chat_cpu)
    for api in translation.ROUTES:
        add(f"translated-{api}", "llama-cpp", translation.stream, api)
        for server in ("llama-cpp", "llama-server"):
            add(f"long-history-{api}-{server}", server, translation.long_history, api)
    for name in stalling.NUISANCES:
        add(f"beside-{name}", "llama-server", stalling.measure, name)


def _add_caches(add: Callable[..., None]) -> None:
    for name, setup in scenes.SETUPS.items():
        for tokens in (scenes.SHORT, scenes.LONG):
            title = checkpoints.first_token_title(name, tokens)
            add(title, setup.server, partial(checkpoints.first_token, tokens=tokens), name)
        add(f"computed-tokens-{name}", setup.server, checkpoints.computed_tokens, name)
        if not setup.extra and setup.server != "llama-server":  # which keeps its own
            add(f"memory-{name}", setup.server, checkpoints.memory, name)
    for server, kind in restarts.SETUPS:
        add(f"restart-{server}-{kind}", server, restarts.first_token, kind)
    for server in restarts.SERVERS:
        add(f"disk-cost-{server}", server, restarts.cost)
        add(f"after-a-pause-{server}", server, pauses.measure)
    for server in memory_budget.SERVERS:
        add(f"budget-{server}", server, memory_budget.measure)
