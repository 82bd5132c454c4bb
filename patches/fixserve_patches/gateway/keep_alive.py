"""The layer of `keep-alive`."""

from fixserve.gateway.backend import Layer


class KeepAlive(Layer):
    """Has a silent stream get signs of life, in the words of its client's API."""

    # This is long enough for a refusal to keep its status, and well below the limits of proxies.
    keep_alive_seconds = 10.0
