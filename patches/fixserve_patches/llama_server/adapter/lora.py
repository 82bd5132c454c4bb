"""The LoRA adapters of a running llama-server, and the scales that a request gets."""

import struct
from functools import partial
from typing import Any

from fixserve import attached
from fixserve.gateway.backend import ChildClient, Headers
from fixserve.gateway.child_client import ChildDiedError
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.instance import Instance

ROUTE = "/lora-adapters"
# The scale of each adapter that is on, by its id.
Scales = frozenset[tuple[int, float]]


def has_adapters(instance: Instance) -> bool:
    """Return whether the server was started with any, by a flag, a variable or a preset."""
    return attached(instance, "has_adapters", partial(instance.flags.matches, "--lora(-scaled)?"))


async def listed_adapters(
    link: ChildClient, instance: Instance, headers: Headers
) -> list[Body] | None:
    """Return the adapters with their default scales, or None if the server declines.

    It raises ChildDiedError if the server has died, so that the attempt starts over.
    """
    if not has_adapters(instance):
        return []
    listed = await instance.look(link, ROUTE, headers)
    if instance.child.ended.done():
        raise ChildDiedError(instance.child)
    return listed if isinstance(listed, list) else None


def own_fields(body: Body) -> Body:
    """Return a request's fields with its `extra_params` laid over them, as later builds do."""
    extra = body.get("extra_params")
    return {**body, **extra} if isinstance(extra, dict) else body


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
