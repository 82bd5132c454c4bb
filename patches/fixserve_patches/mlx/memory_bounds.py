"""Finds how much memory an MLX server may take, and holds MLX's buffer cache to a set budget."""

from fixserve import set_note
from fixserve.host.activation import current_settings
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.shared.memory.budget import give_freed_memory_back, machine_memory
from fixserve_patches.shared.memory.footprint import Bounds

_BUFFER_CACHE_SHARE = 0.02
_NO_BUDGET = "Off, as the model is not within this machine's usual memory. Set memory_bytes."


def bounds_for(fix_id: str, weights: int) -> Bounds | None:
    """Returns None where no budget is set and the machine's own would refuse the model."""
    bounds = _set_bounds() or _default_bounds(weights)
    set_note(fix_id, "" if bounds else _NO_BUDGET)
    return bounds


def metal_bounds(working_set: int, limit: int, weights: int) -> Bounds | None:
    """Returns the default on a Mac, from Metal's recommended working set and MLX's own limit."""
    if weights >= limit:
        return None
    # The working set is only advice, and a model that nearly fills it runs on the bare server.
    budget = max(working_set, weights + (limit - weights) // 4)
    return Bounds(min(budget, limit), limit)


def _default_bounds(weights: int) -> Bounds | None:
    """The buffer cache is left alone: Metal's allocator empties it as it nears the working set."""
    if mx.metal.is_available():
        working_set = int(mx.device_info()["max_recommended_working_set_size"])
        return metal_bounds(working_set, _mlx_limit(), weights)
    memory = machine_memory()
    # Another GPU has memory of its own.
    is_on_the_cpu = mx.default_device().type == mx.DeviceType.cpu
    return Bounds(memory, memory) if is_on_the_cpu and weights < memory else None


def _set_bounds() -> Bounds | None:
    if (budget := current_settings().memory_bytes) is None:
        return None
    give_freed_memory_back()
    if mx.metal.is_available():
        # Metal's allocator then releases cached buffers, which are wired, only to stay below this.
        mx.set_memory_limit(min(_mlx_limit(), budget))
    else:
        mx.set_cache_limit(min(mx.set_cache_limit(0), int(budget * _BUFFER_CACHE_SHARE)))
    return Bounds(budget, budget)


def _mlx_limit() -> int:
    """Older releases tell the limit only in return for a new one."""
    limit = int(mx.set_memory_limit(machine_memory()))
    mx.set_memory_limit(limit)
    return limit
