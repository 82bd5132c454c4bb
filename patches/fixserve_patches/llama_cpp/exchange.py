"""One HTTP request, as the fixes further in see it."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass
class Exchange:
    body: Mapping[str, Any]
    usage: dict[str, int] | None = None

    def usage_json(self) -> dict[str, Any]:
        assert self.usage is not None
        prompt, completion = self.usage["prompt_tokens"], self.usage["completion_tokens"]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self.usage["cached"]},
        }


# The server's worker threads inherit the context of the request that they work for.
CURRENT: ContextVar[Exchange | None] = ContextVar("fixserve_exchange", default=None)
current_exchange = CURRENT.get
