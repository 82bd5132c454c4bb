"""The server reads these variables as it starts."""

from fixserve.gateway.backend import Layer
from fixserve.gateway.child_client import ChildClient


class PrefixCache(Layer):
    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        if "APC_ENABLED" not in self.backend.variables:
            # Its own files have no checksum, and go by a model's name alone.
            self.backend.add_defaults({"APC_ENABLED": "1", "APC_DISK_ENABLED": "0"})
            # Its usual blocks end at 32,768 tokens, and it keeps whole states only from 50,000 on.
            self.backend.add_defaults({"APC_NUM_BLOCKS": "4096"})
