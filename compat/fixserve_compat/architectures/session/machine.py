"""Describes this machine, and reads the most memory that a process has held."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

IS_MAC = platform.system() == "Darwin"
MEMORY_MEASURE = (
    "the footprint, which has Metal's buffers but not a mapped GGUF"
    if IS_MAC
    else "resident memory, without that of a discrete GPU"
)
_RUSAGE_INFO_V4 = 4


class _ResourceUsage(ctypes.Structure):
    """macOS's `rusage_info_v4`."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("earlier", ctypes.c_uint64 * 28),
        ("lifetime_max_phys_footprint", ctypes.c_uint64),
        ("later", ctypes.c_uint64 * 6),
    )


def description() -> str:
    """Return the processor, the memory and the system in one line."""
    system = f"macOS {platform.mac_ver()[0]}" if IS_MAC else sys.platform.capitalize()
    memory = round(psutil.virtual_memory().total / 2**30)
    return f"{_processor()}, {os.cpu_count()} cores, {memory} GB, {system}"


def _processor() -> str:
    name = ""
    with suppress(OSError):
        if IS_MAC:
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            name = subprocess.run(command, capture_output=True, text=True).stdout
        elif found := re.search(r"model name\s*:(.*)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return name.strip() or platform.machine()


def peak_bytes(pid: int) -> int | None:
    """Return the kernel's own high-water mark, or None if it does not tell."""
    with suppress(OSError):
        if IS_MAC:  # where resident memory leaves out the GPU's buffers
            usage = _ResourceUsage()
            ask = ctypes.CDLL("/usr/lib/libproc.dylib").proc_pid_rusage
            has_failed = ask(pid, _RUSAGE_INFO_V4, ctypes.byref(usage))
            return None if has_failed else int(usage.lifetime_max_phys_footprint)
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return None
