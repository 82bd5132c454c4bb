"""The version of fixserve."""

__version__ = "0.1.0"
