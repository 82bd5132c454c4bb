"""Learns which tokens end a reply, from a second llama-server that stops after the vocabulary.

The running server cannot be asked. Build 9222 lists them in its answer to `ignore_eos`, but 8646
gives an empty list, and each question to it takes a slot that may hold a conversation.
"""

import asyncio
import os
import re
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.private_folder import private_folder
from fixserve_patches.llama_server.adapter.instance import Instance

_SECONDS = 60
_END_TOKEN = re.compile(rb"print_info: EOG token += ([0-9]+) ")
# This line follows the list, before any weight is read.
_AFTER_THE_LIST = b"print_info: max token length"
_ONLY_TO_LOOK = (
    "--verbose",
    "--device",
    "none",
    "--fit",
    "off",
    "--no-warmup",
    "--ctx-size",
    "256",
)


class _EndTokens(NamedTuple):
    reading: asyncio.Task[set[int]]


async def end_tokens_of(child: ChildClient, instance: Instance, model_path: str) -> set[int]:
    """Return the ids, which are read once for each loaded model. There are none if that failed."""

    def begin() -> _EndTokens:
        command = [child.backend.program[0], "--model", model_path, *_ONLY_TO_LOOK]
        for flag, value in pairwise(instance.arguments or child.backend.arguments):
            if flag == "--override-kv":  # it can name other end tokens
                command += (flag, value)
        return _EndTokens(asyncio.create_task(_read_log(command)))

    return await asyncio.shield(instance.state.get(_EndTokens, begin).reading)


async def _read_log(command: list[str]) -> set[int]:
    # These would give it the first server's log file, downloads and draft model.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with (
        suppress(OSError, TimeoutError, asyncio.TimeoutError, ValueError),
        private_folder() as folder,
    ):
        process = await asyncio.create_subprocess_exec(
            *command,
            *("--host", f"{folder}/s.sock"),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=variables,
        )
        try:
            assert process.stdout is not None
            return await asyncio.wait_for(_listed_in(process.stdout), _SECONDS)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
    return set()


async def _listed_in(log: asyncio.StreamReader) -> set[int]:
    tokens: set[int] = set()
    async for line in log:
        if _AFTER_THE_LIST in line:
            return tokens
        if found := _END_TOKEN.search(line):
            tokens.add(int(found[1]))
    return set()
