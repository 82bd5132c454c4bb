"""Keeps work whose size a client chooses off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# Its own threads, so that large jobs cannot use up those that small ones need.
_threads = ThreadPoolExecutor(4, thread_name_prefix="fixserve-large")


async def off_loop(is_large: bool, function: Callable[..., T], *arguments: Any) -> T:
    """`function` must let go of the interpreter often, as Python code does."""
    if not is_large:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)
