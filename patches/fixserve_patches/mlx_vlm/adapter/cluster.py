"""Keeps the ranks of a cluster in step, with messages between the model's steps."""

from typing import Any

from fixserve import Namespace
from fixserve_patches.mlx_vlm.adapter.upstream import SERVER

Message = dict[str, Any]

_SCHEDULE = Namespace(f"{SERVER}.distributed_schedule", ">=0.8.6", if_module_exists=True)
# Every rank passes its own message, and gets those of all ranks.
exchanging = _SCHEDULE.stage("gather_json", "group value")
SEAMS = (_SCHEDULE / "DistributedBatchScheduler").seams("exchange error")


def exchange(owner: Any, message: Message) -> list[Message]:
    """Return the message of each rank. All ranks must call this together."""
    messages: list[Message] = owner.distributed_schedule.exchange(message)
    return messages


def is_schedule(message: object) -> bool:
    """Return whether this is the message by which the ranks agree on their next requests.

    It carries the `error` of any batch that has failed, and may have keys of other code's.
    """
    return isinstance(message, dict) and message.get("phase") == "schedule"


def forgive_error(owner: Any, messages: list[Message]) -> list[Message]:
    """Return the messages without their errors, any one of which ends generation on all ranks."""
    owner.distributed_schedule.error = None
    return [message | {"error": None} for message in messages]
