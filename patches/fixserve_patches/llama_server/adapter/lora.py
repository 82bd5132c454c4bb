"""The LoRA adapters of a running llama-server, and the scales that a request gets."""

import struct
from typing import Any

from fixserve.gateway.child_client import ChildClient, ChildDiedError
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.instance import Instance

ROUTE = "/lora-adapters"
# The scale of each adapter that is on, by its id.
Scales = frozenset[tuple[int, float]]


def has_adapters(instance: Instance) -> bool:
    """Return whether the server was started with any, by a flag, a variable or a preset."""
    return instance.setup.has_adapters


async def listed_adapters(
    child: ChildClient, instance: Instance, headers: Headers
) -> list[Body] | None:
    """Return the adapters with their default scales, or None if the server declines.

    It raises ChildDiedError if the server has died, so that the attempt starts over.
    """
    if not has_adapters(instance):
        return []
    listed = await instance.look(child, ROUTE, headers)
    if instance.process.ended.done():
        raise ChildDiedError(instance.process)
    return listed if isinstance(listed, list) else None


def scales_in(adapters: Any) -> Scales | None:
    """Return the scales in a request's `lora` or the server's list. None means malformed."""
    try:
        by_id = {int(each.get("id", -1)): _float32(each.get("scale", 0)) for each in adapters}
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None
    return frozenset((adapter, scale) for adapter, scale in by_id.items() if scale)


def as_field(adapters: list[Body]) -> list[Body]:
    """Return the `lora` field that asks for the scales of these adapters."""
    return [{"id": adapter.get("id"), "scale": adapter.get("scale")} for adapter in adapters]


def uses_activated_lora(adapters: list[Body]) -> bool:
    """Return whether an aLoRA is on. It applies only after a prompt's last invocation tokens."""
    return any(each.get("scale") and each.get("alora_invocation_tokens") for each in adapters)


def _float32(scale: Any) -> float:
    """Round as the server does, so that a request's 0.3 equals the 0.3 that it lists."""
    (rounded,) = struct.unpack("f", struct.pack("f", float(scale)))
    return float(rounded)
