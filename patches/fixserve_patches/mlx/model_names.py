"""Tells whether two names stand for one model."""

import os
from contextlib import suppress
from importlib import import_module


def folder_of(name: str) -> str:
    """Return the folder of a repository's copy on this machine, or else the name as it is."""
    if not os.path.exists(name):
        with suppress(ValueError):  # no repository has such a name
            found = import_module("huggingface_hub").try_to_load_from_cache(name, "config.json")
            if isinstance(found, str):
                return os.path.dirname(found)
    return name


def is_same_model(first: str, second: str) -> bool:
    """Return whether two paths or repositories lead to the same folder."""
    if first == second:
        return True
    try:
        return os.path.samefile(folder_of(first), folder_of(second))
    except (OSError, ValueError):
        return False
