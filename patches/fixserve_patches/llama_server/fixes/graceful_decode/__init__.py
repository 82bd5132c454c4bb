"""A full KV cache or an invalid byte costs no reply."""

from fixserve_patches.llama_server.fixes.graceful_decode.kv_guard import KvGuard
from fixserve_patches.llama_server.fixes.graceful_decode.lone_bytes import LoneBytes

__all__ = ["KvGuard", "LoneBytes"]
