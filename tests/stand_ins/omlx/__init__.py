"""A STAND-IN for oMLX, written for these tests. It proves nothing about the app itself."""

__version__ = "0.3.8"
