"""A STAND-IN for LM Studio's engine, written for these tests. It proves nothing about the app."""

from mlx_engine.generate import create_generator, load_model

__all__ = ["create_generator", "load_model"]
