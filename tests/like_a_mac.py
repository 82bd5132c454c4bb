"""Simulates on Linux what macOS does differently, in each Python process of a server.

- There is no /proc or /sys. psutil may still read them, since on macOS it asks the kernel.
- A process starts with 256 descriptors, and may raise that to 10,240.
- A limit on address space is refused.
- A port that is bound but not listening gives no answer, as on XNU.
"""

import errno
import os
import resource
import socket
import sys
from pathlib import Path

DESCRIPTORS = (256, 10_240)
_SITECUSTOMIZE = """
import sys
sys.path.append({tests!r})
__import__("like_a_mac").simulate()
"""
_STARTED = "LIKE_A_MAC"
_queued_connections = []


def variables_for(folder):
    """Return the variables that start the simulation. Temporary files go to `folder`/T."""
    site = folder / "mac"
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(tests=str(Path(__file__).parent)))
    (folder / "T").mkdir(exist_ok=True)
    return {"PYTHONPATH": str(site), "TMPDIR": str(folder / "T")}


def simulate():
    if not os.environ.get(_STARTED):  # a child inherits what its parent has set
        os.environ[_STARTED] = "1"
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, [min(hard, limit) for limit in DESCRIPTORS])
    if sys.platform != "darwin":
        sys.addaudithook(_hide_kernel_files)
        _refuse_address_space_limits()
        _silence_held_ports()


def _hide_kernel_files(event, arguments):
    if event not in ("open", "os.listdir", "os.scandir") or isinstance(arguments[0], int):
        return
    path = os.fsdecode(arguments[0] or "")
    if not f"{path}/".startswith(("/proc/", "/sys/")):
        return
    if not sys._getframe(1).f_globals.get("__name__", "").startswith("psutil"):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _refuse_address_space_limits():
    set_limit = resource.setrlimit

    def set_other_limits(kind, limits):
        if kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            raise ValueError("current limit exceeds maximum limit")
        set_limit(kind, limits)

    resource.setrlimit = set_other_limits


def _silence_held_ports():
    """Give a held port a full queue, since Linux then gives no answer either."""
    bind = socket.socket.bind

    def bind_and_fill_queue(holder, address):
        bind(holder, address)
        if address == ("", 0):
            holder.listen(0)
            port = holder.getsockname()[1]
            _queued_connections.append(socket.create_connection(("127.0.0.1", port)))

    socket.socket.bind = bind_and_fill_queue
