"""A full KV cache or an invalid byte costs no reply."""
