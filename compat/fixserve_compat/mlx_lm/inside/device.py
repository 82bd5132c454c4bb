"""Runs in the upstream's Python, and names the device that MLX computes on."""

from importlib import import_module


def device_name() -> str:
    mx = import_module("mlx.core")
    if mx.default_device() == mx.Device(mx.cpu):
        return "the CPU"
    back_end = "Metal" if mx.metal.is_available() else "CUDA"
    facts = getattr(mx, "device_info", mx.metal.device_info)()
    return f"{back_end} ({facts.get('device_name', 'GPU')})"
