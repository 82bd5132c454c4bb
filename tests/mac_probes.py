"""Shows a simulated Mac to the memory budget, in an MLX server or with the real models."""

from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

from fixserve_compat.mlx_lm.real_models import MACS, MODELS, Mac, build

USUAL_STEP = 2048
NEW_TOKENS = 3000
LENGTHS = (500, 1000, 2000, 4000, 8000, 12_800, *range(16_000, 262_144, 4000))


class _Metal:
    def is_available(self) -> bool:
        return True


class _OnMac:
    """Stands in for `mlx.core`, with the answers that depend on the device."""

    def __init__(self, core, mac: Mac) -> None:
        self._core = core
        self._mac = mac
        self.metal = _Metal()

    def __getattr__(self, name: str):
        return getattr(self._core, name)

    def device_info(self) -> dict[str, int]:
        return {"max_recommended_working_set_size": self._mac.working_set}


def simulate_mac(memory: int, working_set: int) -> None:
    """Show that Mac to the memory budget, but not to models, which would pick Metal's kernels."""
    import mlx.core as mx

    from fixserve_patches.mlx import memory_bounds, memory_costs

    mac = Mac(memory, working_set)
    mx.set_memory_limit(mac.mlx_limit)
    memory_bounds.mx = _OnMac(mx, mac)
    memory_costs.mx = memory_bounds.mx


def serve_on_mac(server, memory, working_set):
    """Prepare a server's process. mlx-vlm's own prompt cache goes by the working set too."""
    import_module(f"{server}.server")
    if server == "mlx_vlm":
        import_module("mlx_vlm.apc")._metal_working_set_bytes = lambda: working_set
    if find_spec("fixserve_patches"):
        simulate_mac(memory, working_set)


def admissions():
    """Yield the budget that a server would make for each model on each Mac, or None."""
    from mlx_lm.models.cache import make_prompt_cache

    from fixserve_patches.mlx.memory_costs import admission_for

    for name in MODELS:
        models = [build(name)]
        for mac in MACS:
            simulate_mac(*mac)
            yield name, mac, admission_for("memory-budget", models, models, make_prompt_cache, None)


def survey():
    """Return, for each pair that has a budget, its longest contexts and a turn at each length."""
    rows = []
    for name, mac, admission in admissions():
        if admission is None:
            continue
        footprint = admission.footprint
        context = MODELS[name].context
        lengths = [tokens for tokens in (*LENGTHS, context - 100) if tokens < context]
        rows.append(
            {
                "model": name,
                "mac": mac,
                "weights": footprint.costs.weights,
                "cached": footprint.longest_cached(context, footprint.room.budget, 512),
                "listed": footprint.context_to_advertise(context),
                "served": footprint.longest_served(context),
                "turns": [turn(admission, tokens) for tokens in lengths],
            }
        )
    return rows


def turn(admission, tokens):
    """Play a turn that has a long tool result, with all of the prompt before that in the cache."""
    from fixserve import RequestError

    costs = admission.footprint.costs
    seen = {"tokens": tokens, "state": costs.state(tokens), "is_refused": False}
    with ExitStack() as cleanup:
        exchange = SimpleNamespace(cleanup=cleanup)
        try:
            admission.enter(exchange, tokens, 1)
        except RequestError:
            return seen | {"is_refused": True}
        ticket = admission.ticket_of(exchange)
        ticket.cached = max(tokens - NEW_TOKENS, 0)
        stored = costs.state(ticket.cached)
        seen["step"] = admission.step_size(USUAL_STEP, newest=stored)
        seen["keeps_earlier_turn"] = admission.room_for_caches(seen["step"]).budget >= stored
    seen["room_afterwards"] = admission.room_for_caches(USUAL_STEP)
    return seen
