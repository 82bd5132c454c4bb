"""A script for a new network namespace, which gives a command one port there and nothing else.

Its arguments are the Unix socket that the port leads to, the port, and the command.
"""

import asyncio
import fcntl
import signal
import socket
import struct
import sys
from contextlib import suppress
from functools import partial

_SET_INTERFACE_FLAGS = 0x8914
_UP = 0x1


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(2**16):
            target.write(data)
            await target.drain()
    target.close()


async def _forward(path: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    far_reader, far_writer = await asyncio.open_unix_connection(path)
    await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _run(path: str, port: str, *command: str) -> int:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    await asyncio.start_server(partial(_forward, path), "127.0.0.1", int(port))
    process = await asyncio.create_subprocess_exec(*command)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a Ctrl-C is for the command
    return await process.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(_run(*sys.argv[1:])))
