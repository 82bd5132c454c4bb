"""Finds how much memory an MLX server may take, and holds MLX's buffer cache to a set budget."""

from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.shared.memory.budget import configured_budget, machine_memory, note_budget
from fixserve_patches.shared.memory.footprint import Bounds

_BUFFER_CACHE_SHARE = 0.02


def bounds_for(fix_id: str, weights: int) -> Bounds | None:
    """Return the bounds that are set, or else the machine's, unless they would refuse the model."""
    budget = configured_budget()
    if budget is None:
        bounds = _default_bounds(weights)
    else:
        _limit_buffer_cache(budget)
        bounds = Bounds(budget, budget)
    note_budget(fix_id, is_on=bounds is not None)
    return bounds


def metal_bounds(working_set: int, limit: int, weights: int) -> Bounds | None:
    """Return the default on a Mac, from Metal's recommended working set and MLX's own limit."""
    if weights >= limit:
        return None
    # The working set is only advice, and a model that nearly fills it runs on the bare server.
    budget = max(working_set, weights + (limit - weights) // 4)
    return Bounds(min(budget, limit), limit)


def _default_bounds(weights: int) -> Bounds | None:
    """Return the machine's own bounds, or None if the weights alone are beyond them.

    The buffer cache is left alone, since Metal's allocator empties it as it nears the working set.
    """
    if mx.metal.is_available():
        working_set = int(mx.device_info()["max_recommended_working_set_size"])
        return metal_bounds(working_set, _mlx_limit(), weights)
    memory = machine_memory()
    # Another GPU has memory of its own.
    is_on_the_cpu = mx.default_device().type == mx.DeviceType.cpu
    return Bounds(memory, memory) if is_on_the_cpu and weights < memory else None


def _limit_buffer_cache(budget: int) -> None:
    """Keep the freed buffers that MLX holds on to within a budget that is set."""
    if mx.metal.is_available():
        # Metal's allocator then releases cached buffers, which are wired, only to stay below this.
        mx.set_memory_limit(min(_mlx_limit(), budget))
    else:
        usual_limit = mx.set_cache_limit(0)
        mx.set_cache_limit(min(usual_limit, int(budget * _BUFFER_CACHE_SHARE)))


def _mlx_limit() -> int:
    """Return MLX's memory limit, which older releases give only in return for a new one."""
    limit = int(mx.set_memory_limit(machine_memory()))
    mx.set_memory_limit(limit)
    return limit
